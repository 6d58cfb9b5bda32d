//! The chart: how many times as fast as its peer each path is, on a logarithmic scale.

use std::fmt::{self, Write};

const WIDTH: f64 = 980.0;
const ROW_HEIGHT: f64 = 16.0;
const TOP: f64 = 52.0;
/// Where the labels end, and where a ratio of 1 lies.
const LABEL_END: f64 = 500.0;
const PARITY: f64 = 650.0;
const DOUBLING_WIDTH: f64 = 48.0;
const TICKS: [f64; 8] = [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0];
const MET: &str = "#2b6cb0";
const MISSED: &str = "#dd6b20";

pub struct Bar {
    pub label: String,
    pub speedup: f64,
    pub target: f64,
}

/// A bar that would leave the scale ends just past it.
fn position(speedup: f64) -> f64 {
    PARITY + DOUBLING_WIDTH * speedup.clamp(0.2, 40.0).log2()
}

fn text(out: &mut String, (x, y): (f64, f64), anchor: &str, text: &str) -> fmt::Result {
    let text = text.replace('`', "").replace('&', "&amp;").replace('<', "&lt;");
    writeln!(out, r#"<text x="{x:.0}" y="{y}" text-anchor="{anchor}">{text}</text>"#)
}

fn rectangle(out: &mut String, [x, y, width, height]: [f64; 4], colour: &str) -> fmt::Result {
    writeln!(
        out,
        r#"<rect x="{x:.0}" y="{y}" width="{width:.0}" height="{height}" fill="{colour}"/>"#
    )
}

pub fn draw(bars: &[Bar]) -> Result<String, fmt::Error> {
    let (mut svg, rows_height) = (String::new(), ROW_HEIGHT * bars.len() as f64);
    let (out, height) = (&mut svg, TOP + rows_height + 8.0);
    let style = r#"font-family="sans-serif" font-size="11" xmlns="http://www.w3.org/2000/svg""#;
    writeln!(out, r#"<svg width="{WIDTH}" height="{height}" {style}>"#)?;
    rectangle(out, [0.0, 0.0, WIDTH, height], "white")?;
    let title =
        "Times as fast as the peer. The black mark is the target: blue meets it, orange misses it.";
    text(out, (WIDTH / 2.0, 18.0), "middle", title)?;
    for tick in TICKS {
        let colour = if tick == 1.0 { "#555" } else { "#ddd" };
        rectangle(out, [position(tick), TOP - 4.0, 1.0, rows_height + 4.0], colour)?;
        text(out, (position(tick), TOP - 9.0), "middle", &format!("{tick}×"))?;
    }
    for (index, bar) in bars.iter().enumerate() {
        let (top, end) = (TOP + ROW_HEIGHT * index as f64, position(bar.speedup));
        let colour = if bar.speedup >= bar.target { MET } else { MISSED };
        text(out, (LABEL_END, top + 11.0), "end", &bar.label)?;
        rectangle(out, [end.min(PARITY), top + 3.0, (end - PARITY).abs(), 10.0], colour)?;
        rectangle(out, [position(bar.target), top + 1.0, 2.0, 14.0], "black")?;
        text(out, (WIDTH - 8.0, top + 11.0), "end", &format!("{:.2}×", bar.speedup))?;
    }
    writeln!(out, "</svg>")?;
    Ok(svg)
}
