//! Records from files and from running processes. One that cannot be read is noted and left out.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid_observe::record::{Record, SIZE_MAX};
use braid_observe::{Survey, check_private, default_record_dir};

/// A host that is worth diagnosing may be very busy.
const PATIENCE: Duration = Duration::from_secs(3);
/// Enough for a directory of runs, each with a directory for each host.
const DEPTH_MAX: usize = 3;

#[derive(Default)]
pub struct Gathered {
    pub records: Vec<Record>,
    pub notes: Vec<String>,
}

impl Gathered {
    pub fn ask(&mut self, pids: &[u32], save: Option<&Path>) -> Result<()> {
        let replies = Survey::new(pids, PATIENCE)?.records();
        for reply in replies {
            match reply.answer {
                Ok(record) => self.records.push(record),
                Err(error) => self.notes.push(format!("Process {} has no record here: {error}.", reply.pid)),
            }
        }
        if let Some(directory) = save {
            for record in &self.records {
                braid_observe::save(record, directory)
                    .with_context(|| format!("cannot write in {}", directory.display()))?;
            }
        }
        Ok(())
    }

    pub fn read_usual_directory(&mut self) {
        let chosen = std::env::var_os("BRAID_RECORD_DIR").filter(|name| !name.is_empty()).map(PathBuf::from);
        let is_default = chosen.is_none();
        let directory = chosen.unwrap_or_else(default_record_dir);
        if !directory.exists() {
            return;
        }
        if is_default && let Err(error) = check_private(&directory) {
            return self.notes.push(format!("Skipped {}: {error}.", directory.display()));
        }
        self.visit(&directory, 0);
    }

    pub fn read(&mut self, path: &Path) -> Result<()> {
        fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
        self.visit(path, 0);
        Ok(())
    }

    fn visit(&mut self, path: &Path, depth: usize) {
        let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        let outcome = match path.is_dir() {
            true if depth < DEPTH_MAX => self.read_directory(path, depth),
            false if is_json || depth == 0 => read_file(path).map(|record| self.records.push(record)),
            _ => Ok(()),
        };
        if let Err(error) = outcome {
            self.notes.push(format!("Skipped {}: {error}.", path.display()));
        }
    }

    fn read_directory(&mut self, directory: &Path, depth: usize) -> Result<()> {
        let mut paths = fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        paths.sort();
        paths.iter().for_each(|path| self.visit(path, depth + 1));
        Ok(())
    }
}

fn read_file(path: &Path) -> Result<Record> {
    let found = fs::metadata(path)?;
    // Reading a pipe or a device might never end.
    ensure!(found.is_file(), "it is not a file");
    ensure!(found.len() <= SIZE_MAX, "it is over {} MiB, which no flight record is", SIZE_MAX >> 20);
    Ok(Record::parse(&fs::read(path)?)?)
}
