//! The text of a file that a person saved. Every reader of such files starts here, so all take the same ones.

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};

/// The library takes its hint as a domain. This one's legacy encoding is Windows-1252, which extends Latin-1.
const WESTERN: &[u8] = b"uk";

/// Decodes UTF-8, UTF-16 or Latin-1. Lines end in `\n`, and no-break spaces are plain ones.
pub fn decode(bytes: &[u8]) -> String {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, true);
    let text = detector.guess(Some(WESTERN), Utf8Detection::Allow).decode(bytes).0;
    // Files that were joined have a mark at each joint, and some programs pad a file with NUL or end it with Ctrl-Z.
    let text = text.replace(['\u{feff}', '\0', '\u{1a}'], "");
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
    // A file that was copied from a page may have its code fence.
    text.split('\n').map(|line| if line.starts_with("```") { "" } else { line }).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_and_line_ends_make_no_difference() {
        let saved = "\u{feff}1\u{a0}\u{b5}s\r\n\u{feff}b\rc\n\u{1a}";
        let utf16 = |unit: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(unit).collect();
        for bytes in [Vec::from(saved), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(decode(&bytes), "1 \u{b5}s\nb\nc\n");
        }
    }

    #[test]
    fn latin_1_and_utf_16_without_a_mark_keep_their_letters() {
        for text in ["delay = \"5\u{b5}s\"", "caf\u{e9},4", "name = \"M\u{fc}ller-\u{c5}ngstr\u{f6}m\"", "ni\u{f1}o"] {
            let latin_1 = text.chars().map(|letter| letter as u8).collect();
            let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
            for bytes in [latin_1, utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
                assert_eq!(decode(&bytes), text);
            }
        }
    }
}
