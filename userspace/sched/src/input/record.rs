//! Files as text, and what a TOML table and a CSV row have in common: named values that know their lines.

use super::InputError;

/// Of a value or a line that an error quotes.
const QUOTE_MAX: usize = 80;

pub(super) struct Source {
    pub name: String,
    pub text: String,
}

impl Source {
    pub fn new(name: &str, bytes: &[u8]) -> Self {
        Self { name: name.into(), text: braid_text::decode(bytes) }
    }

    pub fn error(&self, line: usize, message: &str) -> InputError {
        InputError::new(format!("{}, line {line}: {message}", self.name))
    }
}

/// Turns offsets in a text into line numbers.
pub(super) struct Lines(Vec<usize>);

impl Lines {
    pub fn new(text: &str) -> Self {
        Self(text.match_indices('\n').map(|(offset, _)| offset).collect())
    }

    pub fn at(&self, offset: usize) -> usize {
        self.0.partition_point(|&end| end < offset) + 1
    }
}

pub(super) fn quote(text: &str) -> String {
    let cut = if text.chars().nth(QUOTE_MAX).is_some() { "..." } else { "" };
    format!("`{}{cut}`", text.trim().chars().take(QUOTE_MAX).collect::<String>())
}

/// A key or a column's name, whatever its letter case and whatever parts its words.
pub(super) fn key(text: &str) -> String {
    text.trim().to_lowercase().replace([' ', '-'], "_")
}

pub(super) struct Field {
    pub key: &'static str,
    pub value: String,
    pub line: usize,
}

pub(super) struct Record<'a> {
    pub source: &'a Source,
    pub line: usize,
    pub fields: Vec<Field>,
}

impl Record<'_> {
    pub fn error(&self, message: &str) -> InputError {
        self.source.error(self.line, message)
    }

    /// Points at the value, or at the record if it has none.
    pub fn error_at(&self, key: &str, message: &str) -> InputError {
        match self.fields.iter().find(|field| field.key == key) {
            Some(field) => self.source.error(field.line, &format!("{key} is {}: {message}", quote(&field.value))),
            None => self.error(message),
        }
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.fields.iter().find(|field| field.key == key).map(|field| field.value.as_str())
    }

    pub fn get<T>(&self, key: &str, read: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>, InputError> {
        self.text(key).map(read).transpose().map_err(|fix| self.error_at(key, &fix))
    }

    pub fn require<T>(&self, key: &str, read: impl FnOnce(&str) -> Result<T, String>) -> Result<T, InputError> {
        self.get(key, read)?.ok_or_else(|| self.missing(key))
    }

    pub fn require_text(&self, key: &str) -> Result<&str, InputError> {
        self.get(key, |_| Ok(()))?;
        self.text(key).filter(|text| !text.is_empty()).ok_or_else(|| self.missing(key))
    }

    fn missing(&self, key: &str) -> InputError {
        self.error(&format!("there is no value for {key}; add one"))
    }
}
