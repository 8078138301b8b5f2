//! What a client knows of one of the server's files.

use std::ffi::OsStr;
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use crate::dataset::message::BLOCK;
use crate::error::OnFile;
use crate::error::Result;
use crate::name::Name;
use crate::source::Version;

/// One version of a file.
pub(crate) struct Known {
    pub name: Name,
    pub version: Version,
    pub size: u64,
    /// Stands for the server and the name.
    pub key: u128,
    /// What the names of its entries begin with.
    pub stem: String,
}

impl Known {
    pub fn block_len(&self, block: u64) -> u64 {
        BLOCK.min(self.size - block * BLOCK)
    }

    pub fn whole_entry(&self) -> OsString {
        let last = self.name.last().as_bytes();
        let cut = last.len().saturating_sub(ENDING_MAX);
        let cut = str::from_utf8(last).map_or(cut, |text| text.ceil_char_boundary(cut));
        OsStr::from_bytes(&[self.stem.as_bytes(), b"-", &last[cut..]].concat()).into()
    }

    pub fn block_entry(&self, block: u64) -> OsString {
        format!("{}.{block}", self.stem).into()
    }

    pub fn read(&self, entry: &File, buffer: &mut [u8], offset: u64) -> Result<()> {
        entry.read_exact_at(buffer, offset).on("read the cached copy of", &self.name)
    }
}

/// Bytes of a file's own name that its copy keeps, since many readers go by the extension.
const ENDING_MAX: usize = 128;
