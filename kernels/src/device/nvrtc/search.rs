//! Searches the CUDA toolkit and Python installations for the NVRTC library.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, iter};

use glob::Pattern;
use parking_lot::Mutex;

const TOOLKIT_DIRECTORIES: &[&str] = &["lib64", "lib", "targets/*/lib"];
const WHEEL_DIRECTORIES: &[&str] = &["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];

static PYTHON_SITES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Adds a `site-packages` directory in which to search for NVIDIA's NVRTC wheel when a device
/// starts.
pub fn add_python_site(directory: PathBuf) {
    PYTHON_SITES.lock().push(directory);
}

/// Returns library paths in order of preference. The dynamic loader resolves a bare file name.
pub(super) fn find_candidate_paths(major_versions: &[u32]) -> impl Iterator<Item = PathBuf> {
    let file_names: Vec<PathBuf> = major_versions
        .iter()
        .map(|major| format!("libnvrtc.so.{major}").into())
        .collect();
    // The iterator is lazy, because starting Python is slower than all other steps together.
    let registered_sites = PYTHON_SITES.lock().clone();
    let wheel_directories = registered_sites
        .into_iter()
        .chain(find_environment_sites())
        .chain(iter::once_with(query_python_sites).flatten())
        .flat_map(|site| expand_globs(&site, WHEEL_DIRECTORIES));
    let directories = find_toolkits()
        .flat_map(|toolkit| expand_globs(&toolkit, TOOLKIT_DIRECTORIES))
        .chain(wheel_directories);
    let bare_names = file_names.clone();
    let files = directories.flat_map(move |directory| {
        let files = file_names.iter().map(|name| directory.join(name));
        files.filter(|file| file.exists()).collect::<Vec<_>>()
    });
    bare_names.into_iter().chain(files)
}

fn find_toolkits() -> impl Iterator<Item = PathBuf> {
    read_path_variables(&["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"]).chain(expand_globs(
        Path::new("/"),
        &["usr/local/cuda*", "opt/cuda"],
    ))
}

fn find_environment_sites() -> impl Iterator<Item = PathBuf> {
    let user_base = dirs::home_dir().map(|home| home.join(".local"));
    read_path_variables(&["VIRTUAL_ENV", "CONDA_PREFIX"])
        .chain(user_base)
        .flat_map(|prefix| expand_globs(&prefix, &["lib/python3*/site-packages"]))
}

fn query_python_sites() -> Vec<PathBuf> {
    let script =
        "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\\n')";
    // `-I` prevents imports from the working directory.
    let output = Command::new("python3").args(["-I", "-c", script]).output();
    let stdout = output.map(|output| output.stdout).unwrap_or_default();
    let stdout = String::from_utf8_lossy(&stdout);
    stdout.lines().map(PathBuf::from).collect()
}

fn read_path_variables(variables: &[&str]) -> impl Iterator<Item = PathBuf> {
    variables.iter().filter_map(env::var_os).map(PathBuf::from)
}

/// Returns the paths under `root` that match `patterns`. A relative `root` gives none, so that no
/// library is loaded relative to the working directory.
fn expand_globs(root: &Path, patterns: &[&str]) -> Vec<PathBuf> {
    if !root.is_absolute() {
        return Vec::new();
    }
    let root = Pattern::escape(root.to_string_lossy().trim_end_matches('/'));
    patterns
        .iter()
        .filter_map(|pattern| glob::glob(&format!("{root}/{pattern}")).ok())
        .flat_map(|matches| matches.flatten())
        .collect()
}
