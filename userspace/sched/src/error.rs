//! What is wrong with an input.

/// Why a trace cannot be read. Its text gives the file, the line, the value and the fix.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct InputError(String);

impl InputError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self(message.into().replace(char::is_control, " "))
    }
}
