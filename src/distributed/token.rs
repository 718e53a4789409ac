//! The shared secret from which the processes of a cluster derive their MACs.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::{env, fmt};

use datafusion::common::{config_datafusion_err, config_err};
use datafusion::error::Result;
use datafusion_cuda_kernels::CacheKey;
use tempfile::NamedTempFile;

/// The environment variable that holds the cluster's token.
pub const TOKEN_VARIABLE: &str = "DATAFUSION_CUDA_CLUSTER_TOKEN";

const MIN_TOKEN_LENGTH: usize = 16;
const GENERATED_BYTE_COUNT: usize = 32;

/// The BLAKE3 digest of the token. It has no `Display`, and its `Debug` omits the value.
#[derive(Clone)]
pub(super) struct Token(CacheKey);

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Token(redacted)")
    }
}

impl Token {
    /// Surrounding whitespace is ignored. `source` names the origin of `bytes` in the error.
    pub fn try_from_bytes(bytes: &[u8], source: impl fmt::Display) -> Result<Self> {
        let bytes = bytes.trim_ascii();
        if bytes.len() < MIN_TOKEN_LENGTH || !bytes.iter().all(u8::is_ascii_graphic) {
            return config_err!(
                "the cluster token in {source} must be at least {MIN_TOKEN_LENGTH} printable ASCII \
                characters, without spaces"
            );
        }
        Ok(Self(CacheKey::from_description(bytes)))
    }

    /// The token in [`TOKEN_VARIABLE`], or else in the user's token file, which is created if absent.
    pub fn load_default() -> Result<Self> {
        if let Some(value) = env::var_os(TOKEN_VARIABLE) {
            return Self::try_from_bytes(value.as_encoded_bytes(), TOKEN_VARIABLE);
        }
        let data_directory = dirs::data_local_dir().ok_or_else(|| {
            config_datafusion_err!("the user has no home directory, so set {TOKEN_VARIABLE}")
        })?;
        let directory = data_directory.join("datafusion-cuda").join("cluster");
        let path = directory.join("token");
        let bytes = read_or_create_file(&directory, &path).map_err(|error| {
            config_datafusion_err!(
                "cannot use the cluster token file {}: {error}. Correct that, or set {TOKEN_VARIABLE}",
                path.display()
            )
        })?;
        Self::try_from_bytes(&bytes, path.display())
    }

    /// Returns the keyed BLAKE3 hash of `message`, in hexadecimal.
    pub fn compute_mac(&self, message: &[u8]) -> String {
        encode_hex(self.0.derive_key(message).as_bytes())
    }
}

/// Returns [`GENERATED_BYTE_COUNT`] bytes from the system's secure generator, in hexadecimal.
pub(super) fn generate_random_hex() -> io::Result<String> {
    let mut random_bytes = [0; GENERATED_BYTE_COUNT];
    getrandom::fill(&mut random_bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(encode_hex(&random_bytes))
}

fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn read_or_create_file(directory: &Path, path: &Path) -> io::Result<Vec<u8>> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(directory)?;
    check_private("its directory", &fs::metadata(directory)?, "0700")?;
    if !path.try_exists()? {
        create_file(directory, path)?;
    }
    let mut file = File::open(path)?;
    check_private("it", &file.metadata()?, "0600")?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Publishes a complete file with mode 0600 at `path`, unless another process does so first.
fn create_file(directory: &Path, path: &Path) -> io::Result<()> {
    let token = generate_random_hex()?;
    let mut file = NamedTempFile::new_in(directory)?;
    writeln!(file, "{token}")?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

/// Fails unless the current user owns the file or directory, and no other user has access to it.
#[cfg(unix)]
fn check_private(subject: &str, metadata: &Metadata, expected_mode: &str) -> io::Result<()> {
    use std::os::unix::fs::MetadataExt;

    #[cfg(target_os = "linux")]
    {
        // SAFETY: `geteuid` has no preconditions and cannot fail.
        let (owner_id, user_id) = (metadata.uid(), unsafe { libc::geteuid() });
        if owner_id != user_id {
            let message = format!("{subject} is owned by uid {owner_id}, expected uid {user_id}");
            return Err(io::Error::other(message));
        }
    }
    let mode = metadata.mode() & 0o777;
    if mode & 0o077 != 0 {
        let message = format!("{subject} has mode {mode:04o}, expected {expected_mode}");
        return Err(io::Error::other(message));
    }
    Ok(())
}

/// On Windows, the local data directory has an access control list for its user.
#[cfg(not(unix))]
fn check_private(_: &str, _: &Metadata, _: &str) -> io::Result<()> {
    Ok(())
}
