//! The congestion controllers and path choices that ship with braid, by name.

use std::fmt;
use std::str::FromStr;

use super::Controller;

/// A name that is no policy's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{given:?} is not a {kind}; use one of {known}")]
pub struct UnknownPolicy {
    given: String,
    kind: &'static str,
    known: String,
}

macro_rules! named_choice {
    ($(#[$doc:meta])* $name:ident, $kind:literal, $($(#[$meta:meta])* $variant:ident = $text:literal,)+) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$meta])* $variant,)+
        }

        impl $name {
            /// Every choice, the default first.
            pub const ALL: &[Self] = &[$(Self::$variant),+];
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)+ })
            }
        }

        impl FromStr for $name {
            type Err = UnknownPolicy;

            fn from_str(text: &str) -> Result<Self, UnknownPolicy> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($text => Ok(Self::$variant),)+
                    _ => Err(UnknownPolicy { given: text.into(), kind: $kind, known: [$($text),+].join(", ") }),
                }
            }
        }
    };
}

macro_rules! controllers {
    ($($(#[$meta:meta])* $variant:ident = $text:literal => $controller:ty,)+) => {
        named_choice! {
            /// A congestion controller.
            Congestion, "congestion controller", $($(#[$meta])* $variant = $text,)+
        }

        pub(super) fn controller(choice: Congestion) -> Box<dyn Controller> {
            match choice {
                $(Congestion::$variant => Box::<$controller>::default(),)+
            }
        }
    };
}

// A new one is a module that implements `Controller`, and an entry here.
controllers! {
    /// Holds the median delay at a target, and tells random loss from a limit by experiment.
    #[default]
    Swift = "swift" => super::swift::Swift,
    /// TCP's CUBIC: cuts on every loss.
    Cubic = "cubic" => super::cubic::Cubic,
    /// Cuts in proportion to ECN marks.
    Dctcp = "dctcp" => super::dctcp::Dctcp,
    /// The receiver hands out credit.
    Eqds = "eqds" => super::eqds::Eqds,
}

named_choice! {
    /// A way to choose paths.
    Balancing, "path policy",
    /// Reuses paths whose acknowledgements came back fast, and explores as `P2c` does.
    #[default]
    Recycle = "recycle",
    /// The faster of two random paths.
    P2c = "p2c",
    /// Any healthy path.
    Random = "random",
    /// One path for all data, whatever its health: a baseline.
    Single = "single",
}
