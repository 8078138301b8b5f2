//! Everything on rank 0 that reading the source depends on, and that no rank may therefore write to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use super::identity::Identity;
use super::offer::PERMISSIONS;
use crate::error::{OnFile, Result};
use crate::name::Name;

/// Linux follows no more for one path.
const LINKS_MAX: usize = 40;

/// What a walk through the source finds.
#[derive(Default)]
pub(super) struct Listing {
    /// Each before those that it holds.
    pub directories: Vec<Name>,
    /// By directory, the names that are looked up on the way to the source and to the targets of its links.
    lookups: BTreeMap<PathBuf, BTreeSet<OsString>>,
}

impl Listing {
    /// Resolves `path` as the kernel does, and notes each step.
    pub fn follow(&mut self, path: &Path) -> Result<()> {
        let (mut here, mut rest, mut links) = (PathBuf::new(), std::path::absolute(path).on("find", path)?, 0);
        loop {
            let mut parts = rest.components();
            let Some(part) = parts.next() else { return Ok(()) };
            let mut next = parts.as_path().to_owned();
            match part {
                Component::Normal(name) => {
                    self.lookups.entry(here.clone()).or_default().insert(name.into());
                    match fs::read_link(here.join(name)) {
                        Ok(target) if links < LINKS_MAX => (next, links) = (target.join(next), links + 1),
                        _ => here.push(name),
                    }
                }
                Component::ParentDir => _ = here.pop(),
                root_or_current => here.push(root_or_current),
            }
            rest = next;
        }
    }
}

enum Role<'a> {
    /// The source, or a directory below it.
    Inside,
    /// A directory, by its path, in which these names lead to some of the source.
    OnTheWay(&'a Path, &'a BTreeSet<OsString>),
}

pub(super) struct Footprint<'a> {
    pub source: &'a Path,
    pub root: Identity,
    by_inode: HashMap<u64, Vec<(Identity, Role<'a>)>>,
}

impl<'a> Footprint<'a> {
    pub fn new(source: &'a Path, listing: &'a Listing) -> Result<Self> {
        let mut footprint = Self { source, root: Identity::at(source)?, by_inode: HashMap::new() };
        let inside = listing.directories.iter().map(|name| source.join(name)).chain([source.into()]);
        let on_the_way = listing.lookups.iter().map(|(path, names)| (path.clone(), Role::OnTheWay(path, names)));
        for (path, role) in inside.map(|path| (path, Role::Inside)).chain(on_the_way) {
            let identity = Identity::at(&path)?;
            footprint.by_inode.entry(identity.inode).or_default().push((identity, role));
        }
        Ok(footprint)
    }

    fn roles(&self, directory: Identity) -> impl Iterator<Item = &Role<'a>> {
        let alike = self.by_inode.get(&directory.inode).into_iter().flatten();
        alike.filter(move |(identity, _)| identity.is(&directory)).map(|(_, role)| role)
    }

    pub fn holds(&self, directory: Identity) -> bool {
        self.roles(directory).any(|role| matches!(role, Role::Inside))
    }

    /// The entries of `directory` that lead to some of the source, each with its path on this host.
    pub fn entries_in(&self, directory: Identity) -> impl Iterator<Item = (&'a OsStr, PathBuf)> {
        let holders = self.roles(directory).filter_map(|role| match *role {
            Role::OnTheWay(path, names) => Some((path, names)),
            Role::Inside => None,
        });
        holders.flat_map(|(path, names)| names.iter().map(move |name| (name.as_os_str(), path.join(name))))
    }

    /// Whether a copy of what the source has at `relative` would take the place of `entry`.
    pub fn would_replace(&self, relative: &Path, entry: &Path) -> bool {
        let (Ok(sent), Ok(there)) = (fs::metadata(self.source.join(relative)), fs::symlink_metadata(entry)) else {
            return false;
        };
        // A file that is offered its own bytes and mode stays.
        let stays = (sent.dev(), sent.ino()) == (there.dev(), there.ino()) && there.mode() & 0o7777 <= PERMISSIONS;
        sent.is_file() && !stays
    }
}
