//! The report as one HTML file, which has no scripts and fetches nothing.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{Grid, Report, Section, Table, chart};

const STYLE: &str = "
body { font: 15px/1.45 sans-serif; max-width: 1240px; margin: auto; padding: 1em; }
p { max-width: 50em; }
.simulated { background: #fff3cd; padding: .6em; }
.pair { display: flex; flex-wrap: wrap; gap: 1em; align-items: flex-start; }
figure { flex: 0 1 580px; min-width: 0; overflow-x: auto; margin: 0; padding: .5em; border: 1px solid #ccc; }
figure.theirs { border-style: dashed; background: #f6f6f6; }
figcaption { font-weight: bold; margin-bottom: .5em; }
table { border-collapse: collapse; margin-top: 1em; font-size: 12px; width: 100%; }
th, td { padding: .15em .5em; text-align: right; border-bottom: 1px solid #ddd; }
th:first-child { text-align: left; }
";

const OTHERS: &str = "Hollow bars in dashed frames are not ours, but others' published figures, under the \
    names of our nearest modes. The thesis is Jian-Hao Chen, Enhancing Performance of KVM Performance \
    Monitoring Unit Virtualization (National Taiwan University, 2024), with its own patch to Linux 6.9 on \
    a Xeon Silver 4114. The RFC is the first posting of KVM's passthrough vPMU (2024), on Sapphire \
    Rapids. The mail is Like Xu's to the kernel's list of 29 July 2021, on Ice Lake.";

impl Report<'_> {
    /// Our figures and their charts, each beside what others have published.
    pub fn page(&self) -> Result<String> {
        let [origin, legend] = self.introduction();
        let title = format!("tallyvm's benchmarks ({})", self.kind());
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width";
                    meta http-equiv="Content-Security-Policy"
                        content="default-src 'none'; style-src 'unsafe-inline'";
                    title { (title) }
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    h1 { (title) }
                    p class=(self.kind()) { (origin) }
                    p { (legend) }
                    p { (OTHERS) }
                    @for section in &self.sections {
                        h2 { (section.title()) }
                        @if let Some(benchmark) = section.known { p { (benchmark.method) } }
                        @for (title, table) in &section.tables { (self.pair(section, title, table)?) }
                    }
                    @for (heading, lines) in self.notes() {
                        h2 { (heading) }
                        ul { @for line in lines { li { (line) } } }
                    }
                }
            }
        };
        Ok(page.into_string())
    }

    fn pair(&self, section: &Section, title: &str, table: &Table) -> Result<Markup> {
        let theirs = section.published(title);
        // Ours are drawn in their unit if we have it.
        let alike = theirs
            .as_ref()
            .and_then(|(_, grid)| table.get(&grid.quantity));
        let plot = |grid: &Grid, whose: &str, is_ours| {
            let axis = format!("{}, {whose}", grid.quantity.label());
            chart::draw(grid, &axis, is_ours).map(PreEscaped)
        };
        Ok(html! {
            h3 { (title) }
            div.pair {
                figure {
                    figcaption { "Ours, " (self.kind()) }
                    @if let Some(grid) = alike.or(table.values().next()) {
                        (plot(grid, self.kind(), true)?)
                    }
                    @for grid in table.values() { (numbers(grid)) }
                }
                @if let Some((published, grid)) = &theirs {
                    figure.theirs {
                        figcaption { "Published by " (published.authors) ", on real hardware: " (published.source) }
                        (plot(grid, &format!("by {}", published.authors), false)?)
                        (numbers(grid))
                    }
                }
            }
        })
    }
}

fn numbers(grid: &Grid) -> Markup {
    let modes = grid.modes();
    html! {
        table {
            tr { th { (grid.quantity.label()) } @for mode in &modes { th { (mode) } } }
            @for (row, cells) in &grid.rows {
                tr { th { (row) } @for mode in &modes { td { (grid.cell(cells, *mode)) } } }
            }
        }
    }
}
