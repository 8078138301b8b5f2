//! Making sure that no rank would write into the source, before any rank writes anything.
//!
//! Paths cannot show that, because of links, bind mounts and shared file systems. So each rank tells rank 0 the
//! identity of every directory that it would write to and that is there already.

use std::ffi::OsStr;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use braid::Group;
use serde::{Deserialize, Serialize};

use super::control::{hear, tell};
use super::destination;
use super::footprint::{Footprint, Listing};
use super::identity::Identity;
use crate::error::{Error, OnFile, Result, shown};
use crate::name::{Name, is_reserved};

/// A question and its answer each fit in a control message: a byte takes up to 4 in JSON, and an identity under 200.
const QUESTION_MAX: usize = 40 << 10;
const IDENTITY_LEN: usize = 200;

/// Where a rank would write.
#[derive(Serialize, Deserialize)]
struct Site {
    shown: String,
    /// The nearest directory that is there, and then those above it.
    ancestors: Vec<Identity>,
    /// Whether the first of those is the one that it writes to.
    exists: bool,
    /// The name that a lone file gets in that.
    file: Option<Vec<u8>>,
    /// What is in the copy's place now.
    present: Option<Identity>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Which of these directories below the destination are there, and what are they?
    Identify(Vec<Vec<u8>>),
    Proceed {
        is_source: bool,
    },
}

/// Rank 0's part.
pub(super) fn rule_out(group: &Group, source: &Path, listing: &Listing) -> Result<()> {
    let footprint = Footprint::new(source, listing)?;
    let sites = (1..group.world()).map(|rank| Ok((rank, hear(group, rank)?))).collect::<Result<Vec<(_, Site)>>>()?;
    let is_source = |site: &Site| site.present.is_some_and(|present| present.is(&footprint.root));
    let mut existing = Vec::new();
    for (rank, site) in sites.iter().filter(|(_, site)| !is_source(site)) {
        if site.ancestors.iter().any(|&above| footprint.holds(above)) {
            return Err(site.refusal(*rank, "is inside the source"));
        }
        if let Some(&directory) = site.ancestors.first().filter(|_| site.exists) {
            site.check(*rank, &footprint, Path::new(""), directory)?;
            existing.push((*rank, site));
        }
    }
    let mut room = QUESTION_MAX;
    let fits = |_: &Name, next: &Name| {
        let left = room.checked_sub(4 * next.bytes().len() + IDENTITY_LEN);
        room = left.unwrap_or(QUESTION_MAX);
        left.is_some()
    };
    for names in listing.directories.chunk_by(fits) {
        let question = Request::Identify(names.iter().map(|name| name.bytes().into()).collect());
        existing.iter().try_for_each(|&(rank, _)| tell(group, rank, &question).map(drop))?;
        for &(rank, site) in &existing {
            let found: Vec<Option<Identity>> = hear(group, rank)?;
            for (name, directory) in names.iter().zip(found) {
                directory.map_or(Ok(()), |directory| site.check(rank, &footprint, name.as_ref(), directory))?;
            }
        }
    }
    sites
        .iter()
        .try_for_each(|(rank, site)| tell(group, *rank, &Request::Proceed { is_source: is_source(site) }).map(drop))
}

impl Site {
    fn refusal(&self, rank: usize, cause: &str) -> Error {
        let shown = self.shown.replace(char::is_control, "?");
        Error::Refused(format!("rank {rank}'s destination {shown} {cause}; give a destination outside the source"))
    }

    /// `directory` would get what the source has in `relative`.
    fn check(&self, rank: usize, footprint: &Footprint, relative: &Path, directory: Identity) -> Result<()> {
        let is_lost = |(name, entry): &(&OsStr, PathBuf)| match &self.file {
            // Directories of partial files are removed.
            _ if is_reserved(name.as_bytes()) && relative.as_os_str().is_empty() => true,
            Some(file) => file == name.as_bytes(),
            None => footprint.would_replace(&relative.join(name), entry),
        };
        let shared = match footprint.entries_in(directory).find(is_lost) {
            _ if footprint.holds(directory) => relative.to_owned(),
            Some((name, _)) => relative.join(name),
            None => return Ok(()),
        };
        Err(self.refusal(rank, &format!("has {}, which is part of the source and would be written to", shown(&shared))))
    }
}

/// Any other rank's part. False if its copy would be the source itself.
pub(super) fn may_write(group: &Group, directory: &Path, file: Option<&Name>) -> Result<bool> {
    let absolute = std::path::absolute(directory).on("find", directory)?;
    let nearest = absolute.ancestors().find(|above| above.exists()).unwrap_or(&absolute);
    let place = file.map_or(directory.into(), |name| directory.join(name));
    let site = Site {
        shown: shown(&place),
        ancestors: nearest.canonicalize().on("find", nearest)?.ancestors().map(Identity::at).collect::<Result<_>>()?,
        exists: nearest == absolute,
        file: file.map(|name| name.bytes().into()),
        present: (place.is_file() || place.is_dir()).then(|| Identity::at(&place)).transpose()?,
    };
    drop(tell(group, 0, &site)?);
    loop {
        let names = match hear(group, 0)? {
            Request::Identify(names) => names,
            Request::Proceed { is_source } => return Ok(!is_source),
        };
        let root = File::open(directory).on("open", directory)?;
        let identify = |name: &Vec<u8>| {
            let name = Name::new(name)?;
            let path = directory.join(&name);
            match destination::descend(&root, name.as_ref(), &path) {
                Err(Error::File { cause, .. }) if cause.kind() == ErrorKind::NotFound => Ok(None),
                found => Identity::of(&found?, &path).map(Some),
            }
        };
        drop(tell(group, 0, &names.iter().map(identify).collect::<Result<Vec<_>>>()?)?);
    }
}
