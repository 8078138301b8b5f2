//! One judgement, and its remedy.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// In the order in which they are reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    Interface,
    Kernel,
    Driver,
    Offloads,
    Queues,
    Mtu,
    ZeroCopy,
    Interrupts,
    Program,
    Privileges,
    Memlock,
    Files,
    Buffers,
    Ports,
    Allowances,
    Gpu,
    Rdma,
    Link,
    Reachability,
    PathMtu,
    Latency,
    Bandwidth,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Worth knowing, and nothing is wrong.
    Note,
    /// braid will work, but worse than it could.
    Warning,
    /// braid will not work with these settings.
    Failure,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub check: Check,
    pub status: Status,
    pub summary: String,
    /// What `--fix` runs as root, as arguments. It must cost nobody a packet, so it never changes a NIC.
    pub fix: Option<Vec<String>>,
    /// What only a person can do or decide.
    pub advice: Option<String>,
    /// The ranks that a finding between ranks blames.
    pub ranks: Vec<usize>,
}

impl Check {
    pub fn finds(self, status: Status, summary: impl Into<String>) -> Finding {
        Finding { check: self, status, summary: summary.into(), fix: None, advice: None, ranks: Vec::new() }
    }
}

impl Finding {
    pub fn fixed_by(self, command: &[&str]) -> Finding {
        Finding { fix: Some(command.iter().map(|&word| word.into()).collect()), ..self }
    }

    pub fn advising(self, advice: impl Into<String>) -> Finding {
        Finding { advice: Some(advice.into()), ..self }
    }

    /// For a change to a NIC, which most drivers make by rebuilding their queues.
    pub fn advising_change(self, command: &[&str]) -> Finding {
        self.advising(format!("when the NIC's traffic may be interrupted: {}", command_line(command)))
    }

    pub fn blaming(self, ranks: impl IntoIterator<Item = usize>) -> Finding {
        Finding { ranks: ranks.into_iter().collect(), ..self }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no check is hidden").get_name())
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Status::Ok => "ok",
            Status::Note => "note",
            Status::Warning => "WARN",
            Status::Failure => "FAIL",
        })
    }
}

/// A command as a person can paste it. `shell_words` would quote a plain `name=value` too.
pub fn command_line(words: &[impl AsRef<str>]) -> String {
    let is_plain = |word: &str| word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.=/".contains(&byte));
    let quote = |word: &str| if is_plain(word) { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) };
    words.iter().map(|word| quote(word.as_ref())).collect::<Vec<String>>().join(" ")
}
