//! The text of a file that a person saved. Every reader of such files starts here, so all take the same ones.

/// Decodes UTF-8, or UTF-16 after a byte order mark. Lines end in `\n`, and no-break spaces are plain ones.
///
/// Bytes that are neither become U+FFFD, so a comment may be in any encoding. Give each value to [`check`].
pub fn decode(bytes: &[u8]) -> String {
    // Files that were joined have a mark at each joint, and some programs pad a file with NUL or end it with Ctrl-Z.
    let text = encoding_rs::UTF_8.decode(bytes).0.replace(['\u{feff}', '\0', '\u{1a}'], "");
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
    // A file that was copied from a page may have its code fence.
    text.split('\n').map(|line| if line.starts_with("```") { "" } else { line }).collect::<Vec<_>>().join("\n")
}

/// Fails, with the fix, if some of `value` could not be decoded. Two such names could not be told apart.
pub fn check(value: &str) -> Result<&str, &'static str> {
    if value.contains(char::REPLACEMENT_CHARACTER) {
        Err("that is not UTF-8; save the file as UTF-8")
    } else {
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_and_line_ends_make_no_difference() {
        let saved = "\u{feff}1\u{a0}\u{b5}s\r\n\u{feff}b\rc\n\u{1a}";
        let utf16 = |unit: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(unit).collect();
        for bytes in [Vec::from(saved), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(check(&decode(&bytes)), Ok("1 \u{b5}s\nb\nc\n"));
        }
        assert!(check(&decode(b"caf\xe9")).is_err());
    }
}
