//! Runs the shell as a user would, over files created for each test.

#[cfg(all(feature = "distributed", target_os = "linux"))]
#[path = "cli/tokens.rs"]
mod tokens;

use std::fs::{self, File};
use std::process::{Command, Output};

use tempfile::TempDir;

const ON_EMULATOR: [&str; 6] = [
    "--set",
    "gpu.device=emulator",
    "--set",
    "gpu.mode=force",
    "--set",
    "gpu.fallback=error",
];

/// A temporary directory with `logs.csv` and `hosts.csv`.
struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        let fixture = Self(TempDir::new().unwrap());
        fixture.write_file(
            "logs.csv",
            "host,message,bytes\n1,timeout after 30 s,10\n2,timeout after 5 s,20\n1,ok,40\n\
             3,Timeout after 7 s,80\n3,,160\n",
        );
        fixture.write_file("hosts.csv", "id\n1\n3\n");
        fixture
    }

    fn write_file(&self, name: &str, contents: &str) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    /// A shell command that sees no real GPU.
    fn create_command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_datafusion-cuda"));
        command
            .current_dir(&self.0)
            .env("CUDA_VISIBLE_DEVICES", "-1")
            .env("HOME", self.0.path())
            .env("XDG_DATA_HOME", self.0.path())
            .env_remove("DATAFUSION_CUDA_CLUSTER_TOKEN")
            .env("DATAFUSION_CUDA_CACHE_DIR", self.0.path().join("kernels"));
        command
    }

    /// A shell command that prints only CSV.
    fn create_csv_command(&self) -> Command {
        let mut command = self.create_command();
        command.args(["-q", "--format", "csv"]);
        command
    }

    fn open_file(&self, name: &str) -> File {
        File::open(self.0.path().join(name)).unwrap()
    }
}

/// The standard output of a command that must succeed.
fn assert_succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The standard output and standard error of a command that must fail, without panicking.
fn assert_fails(command: &mut Command) -> (String, String) {
    let Output {
        status,
        stdout,
        stderr,
    } = command.output().unwrap();
    let (stdout, stderr) = (
        String::from_utf8(stdout).unwrap(),
        String::from_utf8(stderr).unwrap(),
    );
    assert_eq!(status.code(), Some(1), "{stdout}{stderr}");
    (stdout, stderr)
}

fn format_search_query(file: &str) -> String {
    format!(
        "SELECT count(*) AS n, sum(bytes) AS total FROM '{file}' \
         WHERE message ~* 'timeout after [0-9]+' AND host IN (SELECT id FROM 'hosts.csv')"
    )
}

#[test]
fn csv_and_parquet_results_match_with_and_without_a_device() {
    let fixture = Fixture::new();
    assert_succeeds(
        fixture
            .create_csv_command()
            .args(["-c", "COPY (SELECT * FROM 'logs.csv') TO 'logs.parquet'"]),
    );
    for file in ["logs.csv", "logs.parquet"] {
        for settings in [&[][..], &ON_EMULATOR] {
            let result = assert_succeeds(
                fixture
                    .create_csv_command()
                    .args(settings)
                    .args(["-c", &format_search_query(file)]),
            );
            assert_eq!(result, "n,total\n2,90\n", "{file} {settings:?}");
        }
        let explain = format!("EXPLAIN ANALYZE {}", format_search_query(file));
        let plan = assert_succeeds(
            fixture
                .create_csv_command()
                .args(ON_EMULATOR)
                .args(["-c", &explain]),
        );
        assert!(
            plan.contains("GpuFilterExec") && plan.contains("GpuSemiJoinExec"),
            "{plan}"
        );
    }
}

#[test]
fn gpu_explain_resolves_file_paths_in_the_query() {
    let sql = "SELECT count(*) > 0 AS placed \
        FROM gpu_explain('SELECT host FROM ''logs.csv'' WHERE bytes > 10') WHERE device = 'gpu'";
    let result = assert_succeeds(
        Fixture::new()
            .create_csv_command()
            .args(&ON_EMULATOR[..4])
            .args(["-c", sql]),
    );
    assert_eq!(result, "placed\ntrue\n");
}

#[test]
fn banner_shows_device_or_reason_for_cpu() {
    let fixture = Fixture::new();
    let read_device_line = |command: &mut Command| {
        let output = assert_succeeds(command.args(["-c", "SELECT 1"]));
        output.lines().nth(1).unwrap().to_owned()
    };
    let missing = read_device_line(&mut fixture.create_command());
    let reason = missing.strip_prefix("No GPU in use, so queries run on the CPU: ");
    assert!(reason.is_some_and(|reason| !reason.is_empty()), "{missing}");
    let emulator = read_device_line(
        fixture
            .create_command()
            .env("DATAFUSION_GPU_DEVICE", "emulator"),
    );
    assert!(emulator.starts_with("GPU emulator"), "{emulator}");
    let off = read_device_line(fixture.create_command().args(["--set", "gpu.mode=off"]));
    assert_eq!(off, "No GPU in use: gpu.mode is off");
}

#[test]
fn failed_statement_stops_command_file_and_stdin() {
    let fixture = Fixture::new();
    let sql = "SELECT 1 AS a;\n\nSELECT nothing\nFROM 'logs.csv';\nSELECT 2 AS b;\n";
    fixture.write_file("script.sql", sql);
    for (command, expected) in [
        (fixture.create_csv_command().args(["-c", sql]), "Error: "),
        (
            fixture.create_csv_command().args(["-f", "script.sql"]),
            "script.sql, statement at line 3",
        ),
        (
            fixture
                .create_csv_command()
                .stdin(fixture.open_file("script.sql")),
            "standard input, statement at line 3",
        ),
    ] {
        let (stdout, stderr) = assert_fails(command);
        assert_eq!(stdout, "a\n1\n");
        assert!(
            stderr.contains(expected) && stderr.contains("nothing"),
            "{stderr}"
        );
    }
}

#[test]
fn errors_name_the_invalid_input() {
    let fixture = Fixture::new();
    fixture.write_file("unclosed.sql", "SELECT 'a;");
    for (arguments, expected) in [
        (["-f", "missing.sql"], "cannot read missing.sql"),
        (["-f", "unclosed.sql"], "unclosed.sql: Unterminated string"),
        (["-c", "SELECT * FROM 'missing.parquet'"], "missing.parquet"),
        (["-c", "SELEC 1"], "SELEC"),
        (["--set", "gpu.mode=sometimes"], "cannot set gpu.mode"),
    ] {
        let (_, stderr) = assert_fails(fixture.create_csv_command().args(arguments));
        assert!(stderr.contains(expected), "{stderr}");
    }
}

#[test]
fn scripts_may_have_a_byte_order_mark_crlf_and_stray_semicolons() {
    let fixture = Fixture::new();
    fixture.write_file(
        "script.sql",
        "\u{feff}#!/usr/bin/env datafusion-cuda\r\n-- It's a comment; really.\r\n\
         SELECT 'é;' AS a;; SELECT /* ; */\r\n2 AS b; -- Another.\r\nSELECT 3 AS c\r\n-- The end.",
    );
    let expected = "a\né;\nb\n2\nc\n3\n";
    assert_eq!(
        assert_succeeds(fixture.create_csv_command().args(["-f", "script.sql"])),
        expected
    );
    assert_eq!(
        assert_succeeds(
            fixture
                .create_csv_command()
                .stdin(fixture.open_file("script.sql"))
        ),
        expected
    );
}

#[test]
fn maxrows_truncates_tables_but_not_csv() {
    let fixture = Fixture::new();
    let arguments = ["--maxrows", "2", "-c", "SELECT * FROM range(50000)"];
    assert!(
        assert_succeeds(fixture.create_command().args(arguments)).contains("First 2 displayed")
    );
    assert_eq!(
        assert_succeeds(fixture.create_csv_command().args(arguments))
            .lines()
            .count(),
        50001
    );
}

#[test]
fn datafusions_environment_and_table_functions_work() {
    let fixture = Fixture::new();
    let output = assert_succeeds(
        fixture
            .create_csv_command()
            .env("DATAFUSION_EXECUTION_BATCH_SIZE", "77")
            .args([
                "-c",
                "SHOW datafusion.execution.batch_size",
                "COPY (VALUES (1), (2)) TO 'two.parquet'",
                "SELECT row_group_num_rows FROM parquet_metadata('two.parquet')",
            ]),
    );
    assert!(output.contains("batch_size,77\n"), "{output}");
    assert!(output.ends_with("row_group_num_rows\n2\n"), "{output}");
}

#[cfg(feature = "distributed")]
#[test]
fn worker_option_errors_name_the_invalid_input() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let occupied_address = listener.local_addr().unwrap().to_string();
    for (arguments, expected) in [
        (["--workers", "127.0.0.1", "-q"], "expected HOST:PORT"),
        (
            ["--workers", "ftp://127.0.0.1:1", "-q"],
            "expected HOST:PORT",
        ),
        (
            ["--workers=127.0.0.1:1", "--tls-ca", "missing.pem"],
            "cannot read missing.pem",
        ),
        (["worker", "--tls-key", "worker.key"], "--tls-certificate"),
        (["worker", "--device", "first"], "a device ordinal"),
        (["worker", "--memory-limit", "0%"], "a percentage such as"),
        (["worker", "--listen", "127.0.0.1"], "cannot listen on"),
        (
            ["worker", "--listen", &occupied_address],
            "cannot listen on",
        ),
    ] {
        let output = Fixture::new()
            .create_command()
            .args(arguments)
            .output()
            .unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && stderr.contains(expected),
            "{stderr}"
        );
    }
}

#[test]
fn functions_follow_a_time_zone_from_the_command_line() {
    let zone = "--set=datafusion.execution.time_zone=+01:00";
    let sql = "SELECT to_unixtime('1970-01-02') AS seconds";
    let result = assert_succeeds(Fixture::new().create_csv_command().args([zone, "-c", sql]));
    assert_eq!(result, "seconds\n82800\n");
}
