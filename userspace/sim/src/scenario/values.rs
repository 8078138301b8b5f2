//! Values as people write them: sizes, rates, times, shares and lists of hosts.

use std::fmt;
use std::str::FromStr;

use braid_text::parse;
pub(super) use braid_text::parse::{flag, hosts, share};
use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};

use crate::network::{Node, Place};
use crate::units::{Rate, Time};

/// Any scalar, or a list of them joined by commas. Each key reads it in its own way, and so can name the fix.
#[derive(Debug)]
pub(super) struct Text(pub String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextVisitor).map(Self)
    }
}

struct TextVisitor;

impl<'de> Visitor<'de> for TextVisitor {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number or quoted text")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<String, E> {
        Ok(text.trim().into())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<String, E> {
        Ok(value.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<String, A::Error> {
        let mut texts = Vec::new();
        while let Some(Text(text)) = items.next_element()? {
            texts.push(text);
        }
        Ok(texts.join(", "))
    }
}

pub(super) fn count(text: &str, min: u64, max: u64) -> Result<u64, String> {
    parse::count(text, min..=max)
}

pub(super) fn size(text: &str, min: u64, max: u64) -> Result<u64, String> {
    parse::size(text, min..=max)
}

pub(super) fn rate(text: &str) -> Result<Rate, String> {
    parse::rate(text, 1e5..=1e13).map(|bits| Rate(bits.round() as u64))
}

pub(super) fn time(text: &str, min: Time, max: Time) -> Result<Time, String> {
    let time = Time((parse::time(text)? * 1e12).round() as u64);
    if (min..=max).contains(&time) { Ok(time) } else { Err(format!("write a time from {min:?} to {max:?}")) }
}

pub(super) fn place(text: &str) -> Result<Place, String> {
    let node = |text: &str| {
        let (tier, number) = text.split_at(text.find(|c: char| c.is_ascii_digit())?);
        let number = number.trim().parse().ok()?;
        match tier.trim() {
            "host" => Some(Node::Host(number)),
            "leaf" => Some(Node::Leaf(number)),
            "spine" => Some(Node::Spine(number)),
            "core" => Some(Node::Core(number)),
            _ => None,
        }
    };
    let text = text.to_lowercase();
    let place = match text.split_once(['-', '\u{2013}']) {
        Some((a, b)) => node(a).zip(node(b)).map(|(a, b)| Place::Link(a, b)),
        None if text == "spines" => Some(Place::Spines),
        None => node(&text).map(Place::Node),
    };
    place.ok_or_else(|| r#"write "host 0", "leaf 0", "spine 0", "core 0", "spines" or "leaf 0 - spine 1""#.into())
}

pub(super) fn policy<T: FromStr<Err: fmt::Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error| format!("{error}"))
}
