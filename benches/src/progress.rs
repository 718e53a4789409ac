//! Progress bars, drawn only if the output is a terminal.

use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

const TEMPLATE: &str = "{spinner} {prefix} {bar:30} {percent:>3}% {elapsed} {wide_msg}";
/// The redraw interval is long, because drawing competes for CPU with the timed queries.
const TICK_INTERVAL: Duration = Duration::from_millis(250);

static BARS: LazyLock<MultiProgress> =
    LazyLock::new(|| MultiProgress::with_draw_target(ProgressDrawTarget::stdout()));

/// Creates a progress bar that is cleared when it is dropped.
pub fn create_bar(label: String, step_count: usize) -> ProgressBar {
    let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
    let bar = ProgressBar::with_draw_target(Some(step_count as u64), ProgressDrawTarget::hidden())
        .with_style(style)
        .with_prefix(label)
        .with_finish(ProgressFinish::AndClear);
    let bar = BARS.add(bar);
    if !bar.is_hidden() {
        bar.enable_steady_tick(TICK_INTERVAL);
    }
    bar
}

/// Iterates over `items` with a progress bar that shows the current item's name.
pub fn track_items<T>(
    label: String,
    items: &[T],
    get_name: fn(&T) -> &str,
) -> impl Iterator<Item = &T> {
    let bar = create_bar(label, items.len());
    items.iter().zip(0..).map(move |(item, index)| {
        bar.set_position(index);
        bar.set_message(get_name(item).to_owned());
        item
    })
}

/// Hides the progress bars while `print` writes to the terminal.
pub fn suspend_bars(print: impl FnOnce()) {
    BARS.suspend(print);
}
