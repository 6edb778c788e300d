//! The report for a terminal.

use comfy_table::{CellAlignment, presets};

use super::{Grid, Report};

impl Report<'_> {
    /// Our figures, as Markdown.
    pub fn text(&self) -> String {
        let mut blocks = vec![self.introduction().map(|line| printable(&line)).join("\n")];
        for section in &self.sections {
            blocks.push(printable(&format!(
                "# {}: {}",
                section.name,
                section.title()
            )));
            for (title, table) in &section.tables {
                blocks.push(printable(&format!("## {title} ({})", self.kind())));
                blocks.extend(table.values().map(grid));
            }
        }
        for (heading, lines) in self.notes() {
            let items = lines.iter().map(|line| format!("\n- {}", printable(line)));
            blocks.push(format!("# {heading}\n{}", String::from_iter(items)));
        }
        blocks.join("\n\n") + "\n"
    }
}

fn grid(grid: &Grid) -> String {
    let modes = grid.modes();
    let header = modes.iter().map(ToString::to_string);
    let header = [grid.quantity.label().into()].into_iter().chain(header);
    let rows = grid.rows.iter().map(|(row, cells)| {
        let cells = modes.iter().map(|&mode| grid.cell(cells, mode));
        [printable(row)].into_iter().chain(cells).collect()
    });
    markdown(header.collect(), rows)
}

/// A table whose first column has names, and the others numbers.
pub fn markdown(header: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_preset(presets::ASCII_MARKDOWN);
    table.set_header(header).add_rows(rows);
    for column in table.column_iter_mut().skip(1) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.to_string()
}

/// Keeps the text of somebody's result file from steering the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
