//! A scenario file's tables and keys. What the values mean is left to the modules beside this one.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;

use super::values::Text;

/// What is wrong, and where in the text.
pub(super) struct Problem {
    pub span: Option<Range<usize>>,
    pub message: String,
}

impl From<toml::de::Error> for Problem {
    fn from(error: toml::de::Error) -> Self {
        Self { span: error.span(), message: error.message().into() }
    }
}

type Entries = BTreeMap<String, Spanned<Text>>;

/// Read first and alone, so that a later format's keys are not reported as mistakes.
#[derive(Deserialize)]
pub(super) struct Versioned {
    pub version: Option<Spanned<Text>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    #[serde(rename = "version")]
    _version: Text,
    pub run: Option<Spanned<Entries>>,
    pub network: Option<Spanned<Entries>>,
    pub links: Option<Spanned<Entries>>,
    pub host_links: Option<Spanned<Entries>>,
    pub spine_links: Option<Spanned<Entries>>,
    pub core_links: Option<Spanned<Entries>>,
    pub hosts: Option<Spanned<Entries>>,
    #[serde(default)]
    pub workload: Vec<Spanned<Entries>>,
    #[serde(default)]
    pub fault: Vec<Spanned<Entries>>,
}

/// One table of the file.
pub(super) struct Section {
    name: &'static str,
    span: Option<Range<usize>>,
    entries: Entries,
}

impl Section {
    pub fn new(name: &'static str, table: Option<Spanned<Entries>>) -> Self {
        Self {
            name,
            span: table.as_ref().map(Spanned::span),
            entries: table.map(Spanned::into_inner).unwrap_or_default(),
        }
    }

    /// Refuses any other key.
    pub fn allow(&self, keys: &[&str]) -> Result<(), Problem> {
        match self.entries.keys().find(|key| !keys.contains(&key.as_str())) {
            Some(key) => {
                Err(self.problem(key, format!("this {} has no key {key:?}; use {}", self.name, keys.join(", "))))
            }
            None => Ok(()),
        }
    }

    /// Points at the key, or at the table if the key is absent.
    pub fn problem(&self, key: &str, message: impl Into<String>) -> Problem {
        Problem { span: self.entries.get(key).map(Spanned::span).or(self.span.clone()), message: message.into() }
    }

    pub fn get<T>(&self, key: &str, read: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>, Problem> {
        let value = self.entries.get(key).map(|value| read(&value.get_ref().0));
        value.transpose().map_err(|message| self.problem(key, message))
    }

    pub fn require<T>(&self, key: &str, read: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Problem> {
        self.get(key, read)?.ok_or_else(|| self.problem(key, format!("{} needs the key {key:?}; add it", self.name)))
    }
}
