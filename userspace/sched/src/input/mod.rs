//! Reading a trace from TOML and CSV files. `docs/reference/scheduling.md` is the formats' reference.

mod cluster;
mod csv_file;
mod date;
mod jobs;
mod lingjun;
mod record;
mod toml_file;
mod values;

use std::io::Read;
use std::path::{Path, PathBuf};

use self::csv_file::Table;
use self::record::Source;
use self::toml_file::Document;
pub use self::values::seconds as parse_seconds;
use crate::error::InputError;
use crate::trace::Trace;

/// A year of a large cluster's workers; anything larger is some other file.
const FILE_MAX: u64 = 64 << 20;

impl Trace {
    /// Reads the files of one trace. A directory stands for the `topo.csv`, `job.csv` and `worker.csv` in it.
    pub fn load(paths: &[PathBuf]) -> Result<Self, InputError> {
        let expand = |path: &PathBuf| match path.is_dir() {
            true => Table::ALL.map(|table| path.join(table.file_name())).to_vec(),
            false => vec![path.clone()],
        };
        let read = |path: PathBuf| {
            let mut bytes = Vec::new();
            let read = std::fs::File::open(&path).and_then(|file| file.take(FILE_MAX + 1).read_to_end(&mut bytes));
            read.map_err(|error| InputError::new(format!("cannot read {}: {error}", path.display())))?;
            Ok((path.display().to_string(), bytes))
        };
        Self::parse(&paths.iter().flat_map(expand).map(read).collect::<Result<Vec<_>, _>>()?)
    }

    /// Likewise, from the files' names and contents: a TOML file, the three CSV tables, or both.
    pub fn parse(files: &[(String, Vec<u8>)]) -> Result<Self, InputError> {
        let sources = files.iter().map(|(name, bytes)| source(name, bytes)).collect::<Result<Vec<_>, _>>()?;
        let (mut document, mut tables) = (None, [None, None, None]);
        for source in &sources {
            let repeated = if is_toml(source) {
                document.replace(Document::read(source)?).map(|_| "TOML file")
            } else {
                let (table, rows) = csv_file::read(source)?;
                tables[table as usize].replace(rows).map(|_| table.file_name())
            };
            if let Some(kind) = repeated {
                return Err(source.error(1, &format!("this is a second {kind}; give only one")));
            }
        }
        let mut notes = Vec::new();
        let [topo, job_rows, worker_rows] = tables;
        let hosts = topo.as_deref().map(lingjun::Hosts::read).transpose()?;
        let topology = cluster::topology(document.as_ref(), hosts.as_ref(), &mut notes)?;
        let generated = document.as_ref().is_some_and(|document| document.generated);
        let mut trace = Self { topology, jobs: Vec::new(), generated, notes };
        let listed = document.as_ref().map_or(&[][..], |document| &document.jobs);
        match (listed, hosts, job_rows, worker_rows) {
            ([_, ..], _, None, None) => jobs::add(&mut trace, listed)?,
            ([first, ..], ..) => return Err(first.error("jobs are given in CSV too; give them in one place")),
            ([], Some(hosts), Some(jobs), Some(workers)) => lingjun::add(&mut trace, &hosts, &jobs, &workers)?,
            ([], _, None, None) => {
                return Err(InputError::new("there are no jobs; add [[job]] tables, or give job.csv and worker.csv"));
            }
            _ => return Err(InputError::new("jobs in CSV need topo.csv, job.csv and worker.csv; give all three")),
        }
        Ok(trace)
    }
}

fn source(name: &str, bytes: &[u8]) -> Result<Source, InputError> {
    if bytes.len() as u64 > FILE_MAX {
        return Err(InputError::new(format!("{name} is over {} MiB; give a part of the trace", FILE_MAX >> 20)));
    }
    let source = Source::new(name, bytes);
    if source.text.trim().is_empty() { Err(source.error(1, "the file is empty; save it again")) } else { Ok(source) }
}

/// A pipe has no extension, and goes by its text.
fn is_toml(source: &Source) -> bool {
    let sets_version =
        |line: &str| line.split_once('=').is_some_and(|(key, _)| key.trim().eq_ignore_ascii_case("version"));
    match Path::new(&source.name).extension().map(|extension| extension.to_ascii_lowercase()) {
        Some(extension) if extension == "toml" => true,
        Some(extension) if extension == "csv" => false,
        _ => source.text.lines().any(sets_version),
    }
}
