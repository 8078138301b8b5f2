//! Cuts a rank's output into lines, and takes the shell's messages out of it.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::Mutex;

/// A longer line is cut, so that a rank that never ends one cannot fill the launcher's memory.
const MAX_LINE: usize = 1 << 20;
/// More than a message and its mark, which a cut must leave whole.
const MAX_MESSAGE: usize = 512;
/// A pipe's capacity.
const READ_SIZE: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    /// One lock serves both streams, since they often lead to one terminal or file.
    pub fn write(self, lines: &[u8]) -> io::Result<()> {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock();
        match self {
            Stream::Stdout => io::stdout().write_all(lines),
            Stream::Stderr => io::stderr().write_all(lines),
        }
    }
}

pub enum Piece<'a> {
    /// Whole lines, each with its label.
    Lines(&'a [u8]),
    Message(&'a str),
}

pub struct Relay {
    label: String,
    mark: String,
    unfinished: Vec<u8>,
    lines: Vec<u8>,
    last_line: Vec<u8>,
}

impl Relay {
    pub fn new(label: &str, mark: &str) -> Relay {
        Relay { label: label.into(), mark: mark.into(), unfinished: vec![], lines: vec![], last_line: vec![] }
    }

    /// Reads `input` to its end, and returns its last line.
    pub fn run(mut self, mut input: impl Read, mut emit: impl FnMut(Piece)) -> String {
        let mut buffer = vec![0; READ_SIZE];
        loop {
            match input.read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => break,
                Ok(len) => buffer[..len].iter().for_each(|&byte| self.take(byte, &mut emit)),
            }
            self.flush(&mut emit);
        }
        if !self.unfinished.is_empty() {
            self.end_line(&mut emit);
        }
        self.flush(&mut emit);
        String::from_utf8_lossy(&self.last_line).trim().to_owned()
    }

    fn take(&mut self, byte: u8, emit: &mut impl FnMut(Piece)) {
        if byte == b'\n' {
            return self.end_line(emit);
        }
        // A progress bar redraws itself after a carriage return, which would wipe out the label.
        if !self.label.is_empty()
            && self.unfinished.pop_if(|last| *last == b'\r').is_some()
            && !self.unfinished.is_empty()
        {
            self.end_line(emit);
        }
        self.unfinished.push(byte);
        if self.unfinished.len() == MAX_LINE + MAX_MESSAGE {
            let rest = self.unfinished.split_off(MAX_LINE);
            self.end_line(emit);
            self.unfinished = rest;
        }
    }

    /// A message may follow output that lacked its newline.
    fn end_line(&mut self, emit: &mut impl FnMut(Piece)) {
        let mut line = std::mem::take(&mut self.unfinished);
        let tail = line.len().saturating_sub(MAX_MESSAGE);
        let marked = line[tail..].windows(self.mark.len()).position(|window| window == self.mark.as_bytes());
        let message = marked.map(|at| line.split_off(tail + at));
        if message.is_none() || !line.is_empty() {
            self.lines.extend([self.label.as_bytes(), &line, b"\n"].into_iter().flatten());
            line.truncate(MAX_MESSAGE);
            self.last_line = line;
        }
        if let Some(message) = message {
            self.flush(emit);
            emit(Piece::Message(String::from_utf8_lossy(&message[self.mark.len()..]).trim()));
        }
    }

    fn flush(&mut self, emit: &mut impl FnMut(Piece)) {
        if !self.lines.is_empty() {
            emit(Piece::Lines(&self.lines));
            self.lines.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads `text` in two parts, and shows messages in angle brackets.
    fn relayed(text: &str, cut: usize) -> String {
        let (first, second) = text.as_bytes().split_at(cut);
        let mut seen = String::new();
        Relay::new("[0] ", "MARK").run(first.chain(second), |piece| match piece {
            Piece::Lines(lines) => {
                assert!(lines.starts_with(b"[0] ") && lines.ends_with(b"\n"));
                seen += str::from_utf8(lines).unwrap();
            }
            Piece::Message(message) => seen += &format!("<{message}>"),
        });
        seen
    }

    #[test]
    fn lines_and_messages_are_the_same_wherever_a_read_ends() {
        let text = "MARK ready\na\n\nb\r\n\r1%\r2%\nunendedMARK exit 0\nlate";
        for cut in 0..text.len() {
            let expected = "<ready>[0] a\n[0] \n[0] b\r\n[0] 1%\n[0] 2%\n[0] unended\n<exit 0>[0] late\n";
            assert_eq!(relayed(text, cut), expected);
        }
    }

    #[test]
    fn an_endless_line_is_cut_without_losing_a_byte_or_the_message_after_it() {
        for len in [MAX_LINE - 2, MAX_LINE + MAX_MESSAGE - 6, 2 * MAX_LINE + 1000] {
            let seen = relayed(&format!("{}MARK exit 3\n", "y".repeat(len)), 0);
            assert!(seen.ends_with("\n<exit 3>") && seen.matches('y').count() == len);
            assert!(seen.lines().all(|line| line.len() < MAX_LINE + 2 * MAX_MESSAGE));
        }
    }
}
