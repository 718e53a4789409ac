//! The cluster token, from the generated file and from the environment.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use super::{Fixture, assert_fails, assert_succeeds};

const TOKEN_VARIABLE: &str = "DATAFUSION_CUDA_CLUSTER_TOKEN";
const START_WORKER: [&str; 3] = ["worker", "--listen", "127.0.0.1:0"];
const EXPECTED_RESULT: &str = "n\n7\n";

/// Worker processes, which are killed on drop.
struct Workers {
    processes: Vec<Child>,
    addresses: Vec<String>,
}

impl Workers {
    /// Spawns all the workers before waiting for any, so that they race to create the token file.
    fn spawn_processes(command: &mut Command, worker_count: usize) -> Self {
        command.args(START_WORKER).stdout(Stdio::piped());
        let mut workers = Self {
            processes: (0..worker_count)
                .map(|_| command.spawn().unwrap())
                .collect(),
            addresses: Vec::new(),
        };
        for process in &mut workers.processes {
            let mut lines = BufReader::new(process.stdout.as_mut().unwrap()).lines();
            let line = lines.next().unwrap().unwrap();
            workers
                .addresses
                .push(line.strip_prefix("Listening on ").unwrap().to_owned());
        }
        workers
    }

    /// A shell that runs a query with a shuffle between the workers.
    fn create_query_command(&self, fixture: &Fixture) -> Command {
        let mut command = fixture.create_csv_command();
        command
            .args(["--workers", &self.addresses.join(",")])
            .args([
                "--set=datafusion.execution.target_partitions=2",
                "--set=datafusion.optimizer.repartition_file_min_size=1",
                "--set=distributed.file_scan_config_bytes_per_partition=1",
                "-c",
                "SELECT count(*) AS n FROM (SELECT DISTINCT k FROM 'keys.csv')",
            ]);
        command
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        for process in &mut self.processes {
            // Both fail only if the process has exited already.
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}

fn create_fixture() -> Fixture {
    let fixture = Fixture::new();
    let rows: String = (0..1000).map(|index| format!("{}\n", index % 7)).collect();
    fixture.write_file("keys.csv", &format!("k\n{rows}"));
    fixture
}

fn get_token_directory(fixture: &Fixture) -> PathBuf {
    fixture.0.path().join("datafusion-cuda/cluster")
}

fn get_mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn processes_of_one_user_share_a_private_token_file() {
    let fixture = create_fixture();
    let workers = Workers::spawn_processes(&mut fixture.create_command(), 4);
    assert_eq!(
        assert_succeeds(&mut workers.create_query_command(&fixture)),
        EXPECTED_RESULT
    );

    let token_directory = get_token_directory(&fixture);
    assert_eq!(get_mode(&token_directory), 0o700);
    assert_eq!(get_mode(&token_directory.join("token")), 0o600);
    assert_eq!(fs::read_dir(&token_directory).unwrap().count(), 1);

    // Another home directory has another token.
    let other_fixture = create_fixture();
    let (_, stderr) = assert_fails(&mut workers.create_query_command(&other_fixture));
    assert!(
        stderr.contains("wrong cluster token") && stderr.contains(TOKEN_VARIABLE),
        "{stderr}"
    );
}

#[test]
fn the_environment_replaces_the_token_file() {
    let fixture = create_fixture();
    let token = format!("secret-{}", fixture.0.path().display()).replace(' ', "_");
    let workers = Workers::spawn_processes(fixture.create_command().env(TOKEN_VARIABLE, &token), 2);
    let mut command = workers.create_query_command(&fixture);
    command.env(TOKEN_VARIABLE, &token).env("RUST_LOG", "trace");
    let output = command.arg("SHOW ALL").output().unwrap();
    assert!(
        output.stdout.starts_with(EXPECTED_RESULT.as_bytes()),
        "{output:?}"
    );
    assert!(!String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).contains(&token));
    assert!(!get_token_directory(&fixture).exists());

    let (_, stderr) = assert_fails(&mut workers.create_query_command(&fixture));
    assert!(
        stderr.contains("wrong cluster token") && !stderr.contains(&token),
        "{stderr}"
    );
}

#[test]
fn a_worker_does_not_start_with_an_unsafe_token() {
    let fixture = create_fixture();
    let assert_rejected = |command: &mut Command, expected: &str| {
        let (stdout, stderr) = assert_fails(command.args(START_WORKER));
        assert!(stdout.is_empty() && stderr.contains(expected), "{stderr}");
    };
    for token in ["", "short", "has spaces and is long enough"] {
        assert_rejected(
            fixture.create_command().env(TOKEN_VARIABLE, token),
            "at least 16",
        );
    }

    drop(Workers::spawn_processes(&mut fixture.create_command(), 1));
    let token_directory = get_token_directory(&fixture);
    for (path, mode, expected) in [
        (
            token_directory.join("token"),
            0o640,
            "it has mode 0640, expected 0600",
        ),
        (
            token_directory.clone(),
            0o755,
            "its directory has mode 0755, expected 0700",
        ),
    ] {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        assert_rejected(&mut fixture.create_command(), expected);
    }

    // Only root can change a directory's owner. For any other user, `/` has another owner.
    if chown(&token_directory, Some(1), None).is_err() {
        fs::remove_dir_all(&token_directory).unwrap();
        symlink("/", &token_directory).unwrap();
    }
    assert_rejected(
        &mut fixture.create_command(),
        "its directory is owned by uid",
    );
}
