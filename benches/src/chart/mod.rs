//! Renders the results as SVG: a group of bars for each query, on a logarithmic axis.

mod panel;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::Result;
use crate::results::Results;
use panel::Panel;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

// In pixels. `WIDTH` approximates the width at which GitHub renders a README.
const WIDTH: i32 = 900;
const MARGIN: i32 = 16;
const AXIS_WIDTH: i32 = 56;
const PLOT_WIDTH: i32 = WIDTH - 2 * MARGIN - AXIS_WIDTH;
const PLOT_HEIGHT: i32 = 280;
const TITLE_HEIGHT: i32 = 52;
const LINE_HEIGHT: i32 = 20;
const CHARACTER_WIDTH: i32 = 8;

/// The fraction of a query's width that its bars occupy.
const BAR_WIDTH_FRACTION: f64 = 0.8;
const TEXT_COLOR: RGBColor = RGBColor(31, 35, 40);
const GRID_COLOR: RGBColor = RGBColor(225, 228, 232);

pub fn render_svg(results: &Results) -> Result<String> {
    let panels = Panel::from_records(&results.records);
    let total_height = MARGIN + panels.iter().map(compute_panel_height).sum::<i32>();
    let mut svg = String::new();
    {
        let size = (WIDTH as u32, total_height as u32);
        let root_area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        // An opaque background keeps the chart legible in a dark theme.
        root_area.fill(&WHITE)?;
        let mut remaining_area = root_area.margin(MARGIN, 0, MARGIN, MARGIN);
        for panel in &panels {
            let area;
            (area, remaining_area) = remaining_area.split_vertically(compute_panel_height(panel));
            let (heading, plot) = area.split_vertically(compute_heading_height(panel));
            draw_heading(&heading, panel, &results.describe_hardware())?;
            draw_bars(&plot, panel)?;
        }
        root_area.present()?;
    }
    Ok(svg)
}

fn compute_panel_height(panel: &Panel) -> i32 {
    let label_height = compute_rotated_label_height(panel).unwrap_or(0);
    compute_heading_height(panel) + PLOT_HEIGHT + LINE_HEIGHT + label_height + MARGIN
}

fn compute_heading_height(panel: &Panel) -> i32 {
    TITLE_HEIGHT + LINE_HEIGHT * panel.series.len() as i32 + MARGIN / 2
}

/// The height of the query labels when rotated by 90°, or `None` if they fit horizontally.
fn compute_rotated_label_height(panel: &Panel) -> Option<i32> {
    let max_character_count = panel
        .queries
        .iter()
        .map(|name| name.chars().count())
        .max()?;
    let label_length = max_character_count as i32 * CHARACTER_WIDTH;
    (label_length * panel.queries.len() as i32 > PLOT_WIDTH)
        .then_some(label_length - LINE_HEIGHT / 2)
}

/// A text style that is centred vertically on its position.
fn create_text_style(font: impl Into<FontDesc<'static>>, anchor: HPos) -> TextStyle<'static> {
    font.into()
        .color(&TEXT_COLOR)
        .pos(Pos::new(anchor, VPos::Center))
}

/// plotters interprets a font size as a line height, so 16 renders as 13 pixels.
fn create_body_font() -> FontDesc<'static> {
    ("sans-serif", 16).into()
}

fn draw_heading(area: &Area, panel: &Panel, hardware: &str) -> Result<()> {
    let title = create_body_font().resize(22.0).style(FontStyle::Bold);
    area.draw_text(&panel.title, &create_text_style(title, HPos::Left), (0, 10))?;
    let left_aligned = create_text_style(create_body_font(), HPos::Left);
    let right_aligned = create_text_style(create_body_font(), HPos::Right);
    let subtitle = format!("{hardware}. Milliseconds on a logarithmic axis: lower is better.");
    area.draw_text(&subtitle, &left_aligned, (0, 32))?;
    for (series, line) in panel.series.iter().zip(0..) {
        let y = TITLE_HEIGHT + line * LINE_HEIGHT + LINE_HEIGHT / 2;
        let swatch = [(0, y - 6), (12, y + 6)];
        area.draw(&Rectangle::new(swatch, series.color.filled()))?;
        area.draw_text(&series.name, &left_aligned, (20, y))?;
        area.draw_text(&series.summary, &right_aligned, (WIDTH - 2 * MARGIN, y))?;
    }
    Ok(())
}

fn draw_bars(area: &Area, panel: &Panel) -> Result<()> {
    // Bar heights are `log10(ms)`. The axis starts below the minimum, so that every bar is visible.
    let iter_times = || {
        panel
            .series
            .iter()
            .flat_map(|series| series.times.iter().flatten())
    };
    let iter_heights = || iter_times().map(|ms| ms.log10());
    let axis_min = (iter_heights().fold(f64::INFINITY, f64::min) - 0.1).floor();
    let axis_max = iter_heights().fold(axis_min + 1.0, f64::max) + 0.1;
    let query_count = panel.queries.len() as f64;
    let (plot, _) = area.split_vertically(PLOT_HEIGHT);
    let mut chart = ChartBuilder::on(&plot)
        .margin_left(AXIS_WIDTH)
        .build_cartesian_2d(0.0..query_count, axis_min..axis_max)?;

    for power in axis_min as i32..=axis_max.floor() as i32 {
        let y = f64::from(power);
        let line = PathElement::new([(0.0, y), (query_count, y)], GRID_COLOR);
        let label = format!("{:.*}", (-power).max(0) as usize, 10f64.powi(power));
        let label = Text::new(
            label,
            (-6, 0),
            create_text_style(create_body_font(), HPos::Right),
        );
        chart.plotting_area().draw(&line)?;
        chart
            .plotting_area()
            .draw(&(EmptyElement::at((0.0, y)) + label))?;
    }

    let bar_width = BAR_WIDTH_FRACTION / panel.series.len() as f64;
    for (series, series_index) in panel.series.iter().zip(0..) {
        let bars = series.times.iter().zip(0..).filter_map(|(&ms, query)| {
            let left = f64::from(query)
                + (1.0 - BAR_WIDTH_FRACTION) / 2.0
                + f64::from(series_index) * bar_width;
            let corners = [(left, axis_min), (left + bar_width, ms?.log10())];
            Some(Rectangle::new(corners, series.color.filled()))
        });
        chart.draw_series(bars)?;
    }

    let (style, label_offset) = match compute_rotated_label_height(panel) {
        Some(_) => (
            create_text_style(
                create_body_font().transform(FontTransform::Rotate270),
                HPos::Right,
            ),
            6,
        ),
        None => (create_text_style(create_body_font(), HPos::Center), 12),
    };
    for (&name, query) in panel.queries.iter().zip(0..) {
        let label_anchor = EmptyElement::at((f64::from(query) + 0.5, axis_min));
        let label = Text::new(name.to_owned(), (0, label_offset), style.clone());
        chart.plotting_area().draw(&(label_anchor + label))?;
    }
    Ok(())
}
