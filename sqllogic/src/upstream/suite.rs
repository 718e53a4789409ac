//! Finds DataFusion's test suite, and reads it from a writable copy.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use datafusion_sqllogictest::{DFColumnType, read_dir_recursive};
use regex::Regex;
use sqllogictest::{Condition, Record};
use tempfile::TempDir;

use crate::harness::{TestResult, ensure};

/// Returns the directory in which cargo has unpacked the datafusion-sqllogictest crate.
pub fn find_suite_directory() -> TestResult<PathBuf> {
    let output = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
        .args(["metadata", "--format-version=1", "--locked"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .map_err(|error| {
            format!("cannot run `cargo metadata` to find the suite ({error}); pass --suite")
        })?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`cargo metadata` failed: {stderr}");
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let manifest = packages
        .find(|package| package["name"] == "datafusion-sqllogictest")
        .and_then(|package| package["manifest_path"].as_str())
        .ok_or("`cargo metadata` does not list the package datafusion-sqllogictest")?;
    Ok(Path::new(manifest).with_file_name(""))
}

/// A copy of the suite. It is the working directory until dropped, since the suite has relative
/// paths.
pub struct WorkingCopy {
    previous_directory: PathBuf,
    _directory: TempDir,
}

impl WorkingCopy {
    /// Copies the suite from `suite_directory`, and changes the working directory to the copy.
    pub fn try_new(suite_directory: &Path) -> TestResult<Self> {
        let directory = TempDir::new()?;
        // The same depth as in DataFusion's repository, so that `../../testing` stays inside the
        // copy.
        let root = directory.path().join("datafusion/sqllogictest");
        for subdirectory in ["test_files", "data"] {
            for file in read_dir_recursive(suite_directory.join(subdirectory))? {
                let copy = root.join(file.strip_prefix(suite_directory)?);
                fs::create_dir_all(copy.with_file_name(""))?;
                fs::write(copy, fs::read(file)?)?;
            }
        }
        let previous_directory = env::current_dir()?;
        env::set_current_dir(root)?;
        Ok(Self {
            previous_directory,
            _directory: directory,
        })
    }
}

impl Drop for WorkingCopy {
    fn drop(&mut self) {
        if let Err(error) = env::set_current_dir(&self.previous_directory) {
            eprintln!(
                "cannot restore the working directory {}: {error}",
                self.previous_directory.display()
            );
        }
    }
}

/// Returns the location and the SQL of each record of `file` whose conditions select DataFusion.
pub fn read_records(file: &Path) -> TestResult<Vec<(String, String)>> {
    let is_satisfied = |condition: &Condition| match condition {
        Condition::OnlyIf { label } => label.eq_ignore_ascii_case("datafusion"),
        Condition::SkipIf { label } => !label.eq_ignore_ascii_case("datafusion"),
    };
    let records = sqllogictest::parse_file::<DFColumnType>(file)?.into_iter();
    let records = records.filter_map(|record| match record {
        Record::Statement {
            loc,
            conditions,
            sql,
            ..
        }
        | Record::Query {
            loc,
            conditions,
            sql,
            ..
        } if conditions.iter().all(is_satisfied) => Some((loc.to_string().replace('\n', " "), sql)),
        _ => None,
    });
    Ok(records.collect())
}

/// Whether `sql` might read or write a URL. A URL that is only a string value does not count.
pub fn has_remote_location(sql: &str) -> bool {
    static REMOTE_LOCATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?is)\b(location|copy)\b.*://|\b(from|join|describe)\s*['"`]\w+://"#)
            .expect("the pattern is valid")
    });
    REMOTE_LOCATION.is_match(sql)
}
