//! The algorithms, by name.

use std::fmt;
use std::str::FromStr;

use crate::error::Error;

const VARIABLE: &str = "BRAID_ALGO";

/// A pattern of messages that carries out a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Each rank sends only to the next, in the order of measured locality. The least traffic, in the most steps.
    Ring,
    /// Partners swap all that they have. The fewest steps.
    RecursiveDoubling,
    /// Partners swap halves, then quarters, and back.
    HalvingDoubling,
    /// A pipelined binary tree.
    Tree,
    /// Within each host or rack, then between them, then within again.
    Hierarchical,
    /// Each block goes straight to its destination. All-to-all, gather and scatter have no other. A sum or an average of
    /// 16-bit floats is then taken in 32 bits, and rounded once.
    Direct,
}

impl Algorithm {
    /// The algorithms of all-reduce. In each of these lists, the first wins a tie.
    pub const FOR_ALL_REDUCE: &[Self] =
        &[Self::Ring, Self::RecursiveDoubling, Self::HalvingDoubling, Self::Hierarchical, Self::Tree, Self::Direct];
    /// Those of all-gather.
    pub const FOR_ALL_GATHER: &[Self] = &[Self::Ring, Self::RecursiveDoubling];
    /// Those of reduce-scatter.
    pub const FOR_REDUCE_SCATTER: &[Self] = &[Self::Ring, Self::HalvingDoubling, Self::Direct];
    /// Those of broadcast and of reduce.
    pub const FOR_BROADCAST_AND_REDUCE: &[Self] = &[Self::Ring, Self::Tree];

    pub(crate) const ALL: [Self; 6] =
        [Self::Ring, Self::RecursiveDoubling, Self::HalvingDoubling, Self::Tree, Self::Hierarchical, Self::Direct];

    /// As `--algo` and `BRAID_ALGO` spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::RecursiveDoubling => "recursive-doubling",
            Self::HalvingDoubling => "halving-doubling",
            Self::Tree => "tree",
            Self::Hierarchical => "hierarchical",
            Self::Direct => "direct",
        }
    }

    /// Reads a name, or `auto` (or nothing) for `None`.
    pub fn parse_choice(text: &str) -> Result<Option<Self>, Error> {
        let automatic = text.trim().is_empty() || text.trim().eq_ignore_ascii_case("auto");
        (!automatic).then(|| text.parse()).transpose()
    }

    pub(crate) fn from_env() -> Result<Option<Self>, Error> {
        let text = std::env::var_os(VARIABLE).unwrap_or_default();
        Self::parse_choice(&text.to_string_lossy()).map_err(|error| Error::Invalid(format!("{VARIABLE}: {error}")))
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        Self::ALL.into_iter().find(|algorithm| algorithm.name() == name).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::Invalid(format!("there is no algorithm {text:?}; choose from auto, {names}"))
        })
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_in_any_case_and_with_underscores() {
        assert_eq!(Algorithm::parse_choice(" Halving_Doubling\r").unwrap(), Some(Algorithm::HalvingDoubling));
        assert_eq!(Algorithm::parse_choice("AUTO").unwrap(), None);
        assert!(Algorithm::parse_choice("star").unwrap_err().to_string().contains("auto, ring,"));
    }
}
