//! `--fix`: shows the commands, asks, and runs them with no shell.

use std::io::{self, IsTerminal, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::finding::{Finding, command_line};

/// Debian leaves these off a user's `PATH`.
const ADMIN_PATH: &str = ":/usr/local/sbin:/usr/sbin:/sbin";

/// Returns whether anything ran. It talks on standard error, which leaves standard output to the report.
pub fn apply(findings: &[Finding], yes: bool) -> Result<bool> {
    let has_terminal = io::stdin().is_terminal();
    let sudo: &[&str] = match (nix::unistd::geteuid().is_root(), has_terminal) {
        (true, _) => &[],
        (false, true) => &["sudo"],
        (false, false) => &["sudo", "-n"],
    };
    let (mut commands, mut out) = (Vec::new(), io::stderr());
    for (finding, fix) in findings.iter().filter_map(|finding| Some((finding, finding.fix.as_ref()?))) {
        let command: Vec<&str> = sudo.iter().copied().chain(fix.iter().map(String::as_str)).collect();
        writeln!(out, "{}\n    {}", finding.summary, command_line(&command))?;
        commands.push(command);
    }
    if commands.is_empty() {
        writeln!(out, "There is nothing that --fix can run.")?;
        return Ok(false);
    }
    writeln!(out, "These only raise limits, and none outlasts a reboot.")?;
    if !yes {
        ensure!(has_terminal, "--fix asks first, and there is no terminal to ask at; add --yes to run these unasked");
        write!(out, "Run them? [y/N] ")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        if !["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
            writeln!(out, "Nothing was changed.")?;
            return Ok(false);
        }
    }
    commands.iter().try_for_each(|command| run(command))?;
    Ok(true)
}

fn run(words: &[&str]) -> Result<()> {
    let mut path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(ADMIN_PATH);
    let (line, mut command) = (command_line(words), Command::new(words[0]));
    command.args(&words[1..]).env("PATH", path).stdin(Stdio::null()).stdout(io::stderr());
    let status = command.status().with_context(|| format!("cannot run `{line}`; install {}", words[0]))?;
    ensure!(
        status.success(),
        "`{line}` failed ({status}); those before it took effect, and those after it did not run"
    );
    Ok(())
}
