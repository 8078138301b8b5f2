//! Text that people write and read. It knows no file's format, and nothing of the network.

mod decode;
pub mod parse;
pub mod show;

use std::ops::Range;

use comfy_table::{CellAlignment, Table, presets};

pub use self::decode::decode;

/// `text` with `?` for each character that moves the cursor, starts an escape or turns the writing direction.
pub fn printable(text: &str) -> String {
    let misleads = |c: char| {
        c.is_control() || matches!(c, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.replace(misleads, "?")
}

/// One [`printable`] line for each row. The columns in `right` are aligned to the right.
pub fn table(
    rows: impl IntoIterator<Item = impl IntoIterator<Item = impl AsRef<str>>>,
    right: Range<usize>,
) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| printable(cell.as_ref()))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
        if right.contains(&column.index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.lines().map(|line| line.trim_end().into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_line_breaks_are_not_printed() {
        assert_eq!(printable("a\x1b[2J\r\n\u{9b}\u{202e}é"), "a?[2J????é");
    }

    #[test]
    fn a_row_is_one_line_and_columns_allow_for_wide_letters() {
        assert_eq!(table([["job", "GPUs", ""], ["模型", "8", "a\nb"]], 1..2), ["job   GPUs", "模型     8  a?b"]);
    }
}
