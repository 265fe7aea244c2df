//! Lays an outline out for a terminal, or as Markdown.

use crate::report::outline::{Block, Cell};

/// A longer cell pushes its own row out, and not the whole column.
const MAX_COLUMN: usize = 40;

fn bare(cell: &Cell) -> &str {
    let (Cell::Ours(text) | Cell::Theirs(text)) = cell;
    text
}

pub fn text(blocks: &[Block]) -> String {
    let mut lines = Vec::new();
    for block in blocks {
        match block {
            Block::Title(id) => lines.push(format!("Session {id}")),
            Block::Heading(title) => lines.push(format!("\n{title}")),
            Block::Line(cells) => {
                lines.push(format!("  {}", cells.iter().map(bare).collect::<Vec<_>>().join(" ")))
            }
            Block::Verbatim(body) => lines.extend(body.iter().map(|line| format!("  {line}"))),
            Block::Table(columns, rows) => {
                let header = columns.iter().any(|name| !name.is_empty()).then(|| columns.to_vec());
                let indent = if header.is_some() { "  " } else { "" };
                let rows: Vec<Vec<&str>> =
                    header.into_iter().chain(rows.iter().map(|row| row.iter().map(bare).collect())).collect();
                let width =
                    |column: usize| rows.iter().map(|row| row[column].chars().count().min(MAX_COLUMN)).max();
                let widths: Vec<usize> = (0..columns.len()).filter_map(width).collect();
                for row in &rows {
                    let cells: String =
                        row.iter().zip(&widths).map(|(cell, &width)| format!("  {cell:width$}")).collect();
                    lines.push(format!("{indent}{cells}"));
                }
            }
        }
    }
    lines.iter().flat_map(|line| [line.trim_end(), "\n"]).collect()
}

/// More backticks than any run of them in `text`.
fn fence(text: &str, at_least: usize) -> String {
    "`".repeat(text.split(|it| it != '`').map(|run| run.len() + 1).fold(at_least, usize::max))
}

/// In a code span nothing is markup or a link. Renderers disagree on how a `|` is escaped there.
fn code(text: &str) -> String {
    let (text, fence) = (text.replace('|', r"\u{7c}"), fence(text, 1));
    let pad = if text.contains('`') { " " } else { "" };
    if text.is_empty() { text } else { format!("{fence}{pad}{text}{pad}{fence}") }
}

fn quoted(cells: &[Cell], between: &str) -> String {
    let quote = |cell: &Cell| match cell {
        Cell::Ours(text) => text.clone(),
        Cell::Theirs(text) => code(text),
    };
    cells.iter().map(quote).collect::<Vec<_>>().join(between)
}

pub fn markdown(blocks: &[Block]) -> String {
    let render = |block: &Block| match block {
        Block::Title(id) => format!("# Session {}\n", code(id)),
        Block::Heading(title) => format!("## {title}\n"),
        Block::Line(cells) => format!("{}\n", quoted(cells, " ").trim_end()),
        Block::Verbatim(lines) => {
            let body = lines.join("\n");
            format!("{0}text\n{body}\n{0}\n", fence(&body, 3))
        }
        Block::Table(columns, rows) => {
            let body: String = rows.iter().map(|row| format!("| {} |\n", quoted(row, " | "))).collect();
            format!("| {} |\n|{}\n{body}", columns.join(" | "), "---|".repeat(columns.len()))
        }
    };
    blocks.iter().map(render).collect::<Vec<_>>().join("\n")
}
