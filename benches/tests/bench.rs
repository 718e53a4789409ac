//! Runs the benchmark binary on the emulator.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

const BENCH: &str = env!("CARGO_BIN_EXE_bench");
const SINGLE_QUERY_ARGUMENTS: &str = "--suite text --query general_mixed --scale 0.01 --runs 1 --cpu-runs 1 \
    --set gpu.device=emulator --data data --json out.json";

/// A working directory, which also contains the kernel cache and the Python modules.
struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn create_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(BENCH);
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.0)
            .env("DATAFUSION_CUDA_CACHE_DIR", self.0.path().join("kernels"))
            .env("PYTHONPATH", self.0.path());
        command
    }

    fn write_file(&self, name: &str, contents: &str) {
        let file = self.0.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, contents).unwrap();
    }

    fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn read_results(&self) -> Value {
        serde_json::from_str(&self.read_file("out.json")).unwrap()
    }

    fn read_records(&self) -> Vec<Value> {
        self.read_results()["records"].as_array().unwrap().clone()
    }
}

/// Asserts that `command` succeeds, and returns its standard output.
fn run_expecting_success(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Asserts that `command` fails, and returns its standard error.
fn run_expecting_failure(command: &mut Command) -> String {
    let Output { status, stderr, .. } = command.output().unwrap();
    assert!(!status.success());
    String::from_utf8(stderr).unwrap()
}

#[test]
fn every_source_runs_on_the_device_and_matches_the_baseline() {
    let fixture = Fixture::new();
    let arguments =
        format!("{SINGLE_QUERY_ARGUMENTS} --source memory,parquet,resident --chart run.svg");
    let stdout = run_expecting_success(&mut fixture.create_command(&arguments));
    assert!(stdout.contains("geometric mean"));
    assert!(
        !stdout.contains(['\r', '\x1b']),
        "a progress bar was written to a pipe"
    );

    let records = fixture.read_records();
    let sources: Vec<_> = records.iter().map(|record| &record["source"]).collect();
    assert_eq!(sources, ["memory", "parquet", "resident"]);
    for record in &records {
        assert_eq!(record["suite"], "text");
        assert_eq!(record["on_gpu"], true, "{record}");
        assert_eq!(record["equal"], true, "{record}");
        for time_key in ["cpu_ms", "gpu_ms", "gpu_first_ms", "plan_ms"] {
            assert!(record[time_key].is_f64(), "{record}");
        }
    }
    assert_ne!(records[0]["upload_bytes"], 0);
    assert_ne!(records[2]["resident_bytes"], 0);

    run_expecting_success(&mut fixture.create_command("chart out.json again.svg"));
    let hardware = format!(
        "CPU emulator, {} CPU cores",
        fixture.read_results()["cores"]
    );
    for chart in ["run.svg", "again.svg"].map(|name| fixture.read_file(name)) {
        for substring in [&hardware, "text at scale 0.01", "general_mixed", "resident"] {
            assert!(chart.contains(substring), "no `{substring}` in {chart}");
        }
    }
}

#[test]
fn cold_pass_uses_default_settings_and_reuses_baseline_runs() {
    let fixture = Fixture::new();
    let mut command = fixture.create_command(&format!(
        "{SINGLE_QUERY_ARGUMENTS} --source cold,parquet --no-first"
    ));
    let stdout = run_expecting_success(command.args(["--then", "SET gpu.memory_limit = '64M'"]));
    let find_line = |substring| {
        stdout
            .lines()
            .position(|line| line.contains(substring))
            .unwrap()
    };
    assert!(
        find_line("cold") < find_line("CPU emulator"),
        "the GPU was opened before the cold pass"
    );
    assert!(!fixture.0.path().join("kernels").exists());

    let records = fixture.read_records();
    let on_gpu: Vec<_> = records.iter().map(|record| &record["on_gpu"]).collect();
    assert_eq!(on_gpu, [false, true, true]);
    assert!(records[2]["after"].is_string());
    for record in &records {
        assert_eq!(record["equal"], true, "{record}");
        assert_eq!(record["cpu_ms"], records[0]["cpu_ms"]);
    }
}

#[test]
fn the_shell_repeats_each_source() {
    let fixture = Fixture::new();
    // `cargo test --workspace` builds it too.
    let shell = Path::new(BENCH).with_file_name("datafusion-cuda");
    let arguments = "--source resident,parquet --gpu-only --no-first --interface shell --shell";
    let stdout = run_expecting_success(
        fixture
            .create_command(&format!("{SINGLE_QUERY_ARGUMENTS} {arguments}"))
            .arg(shell),
    );
    assert!(stdout.contains("of 1 stayed within 10% plus 2 ms of the Rust API through shell"));

    let records = fixture.read_records();
    assert_eq!(records.len(), 4);
    for pair in records.chunks(2) {
        assert_eq!(pair[1]["interface"], "shell");
        assert_eq!(pair[1]["rust_ms"], pair[0]["gpu_ms"]);
        assert_eq!(pair[1]["equal"], true);
        assert!(pair[1]["gpu_ms"].is_f64());
    }
}

#[test]
fn row_count_mismatch_from_python_fails_the_run() {
    let fixture = Fixture::new();
    fixture.write_file("pyarrow/__init__.py", "");
    fixture.write_file("pyarrow/parquet.py", "");
    fixture.write_file(
        "datafusion_cuda.py",
        "class SessionContext:
    def sql(self, statement): return self
    def collect(self): return [[1, 2], [3]]
    def register_parquet(self, name, directory): pass
def wait_for_warm_ups(): pass",
    );
    let arguments =
        format!("{SINGLE_QUERY_ARGUMENTS} --source parquet --gpu-only --interface python");
    assert!(
        run_expecting_failure(&mut fixture.create_command(&arguments))
            .contains("1 of the queries failed")
    );
    let records = fixture.read_records();
    assert_eq!(records[1]["interface"], "python");
    assert_eq!(records[1]["error"], "wrong result: 3 rows, expected 1");
}

#[test]
fn invalid_arguments_fail_before_any_measurement() {
    let fixture = Fixture::new();
    fixture.write_file(
        "empty.json",
        r#"{"device": null, "cores": 1, "records": []}"#,
    );
    for (arguments, expected) in [
        ("--source parquet,cold", "must be the first source"),
        ("--source cold --scale 1,2", "takes one scale"),
        ("--source cold --suite tpch,logs", "over the same tables"),
        ("--source cold --then SET", "cannot be repeated by --then"),
        ("--interface shell --shell ./absent", "cannot start"),
        ("--interface python --python false", "false exited"),
        ("--chart absent/run.svg", "cannot write absent/run.svg"),
        ("chart absent.json run.svg", "cannot read absent.json"),
        ("chart empty.json run.svg", "empty.json contains no records"),
    ] {
        let stderr = run_expecting_failure(&mut fixture.create_command(arguments));
        assert!(stderr.contains(expected), "{arguments}: {stderr}");
    }
}
