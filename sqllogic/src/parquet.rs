//! Reads Parquet files with and without the plugin, intact and corrupted.

mod chunk;
mod corrupt;
mod generate;
mod oracle;
#[cfg(test)]
mod tests;

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::parquet::file::metadata::ParquetMetaDataReader;
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::harness::{Harness, TestReport, TestResult, ensure};
use generate::FileLayout;
use oracle::{DEVICE_DECODED, RESIDENT, compare_corrupt_files, compare_intact_file};

/// The arguments of `parquet`.
#[derive(Debug, clap::Args)]
pub struct Parquet {
    /// A directory of .parquet files [default: generate a file for each combination of type,
    /// encoding, page version and codec]
    directory: Option<PathBuf>,
    /// Generate only this many files. Each type and encoding is used once before any is reused
    #[arg(long, conflicts_with = "directory")]
    file_count: Option<usize>,
    /// Also read this many copies of each file, each with a corrupt page
    #[arg(long, default_value_t = 0)]
    mutations: u64,
    /// The seed of the generated files and of the corruptions
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl Parquet {
    pub async fn run_checks(&self, harness: &Harness, test_report: &Arc<TestReport>) -> TestResult {
        match &self.directory {
            Some(directory) => self.check_directory(directory, harness, test_report).await,
            None => self.check_generated_files(harness, test_report).await,
        }
    }

    async fn check_directory(
        &self,
        directory: &Path,
        harness: &Harness,
        test_report: &Arc<TestReport>,
    ) -> TestResult {
        let paths = fs::read_dir(directory)?.map(|entry| Ok(entry?.path()));
        let mut paths = paths.collect::<TestResult<Vec<_>>>()?;
        paths.retain(|path| {
            path.extension()
                .is_some_and(|extension| extension == "parquet")
        });
        paths.sort();
        let check_file = |path: PathBuf| async move {
            let name = path.display().to_string();
            let (device, task_report) = (harness.device.clone(), test_report.clone());
            let seeds = self.seed..self.seed + self.mutations;
            let result = harness.spawn_with_timeout(async move {
                let decode_path = compare_intact_file(&path, &device, &task_report).await?;
                println!("{}: {decode_path}", path.display());
                check_mutants(&path, &device, seeds, &task_report).await
            });
            test_report.record_outcome(name, result.await);
        };
        harness
            .run_concurrently(paths.into_iter().map(check_file))
            .await;
        Ok(())
    }

    async fn check_generated_files(
        &self,
        harness: &Harness,
        test_report: &Arc<TestReport>,
    ) -> TestResult {
        let layouts = FileLayout::list_all(&mut StdRng::seed_from_u64(self.seed));
        let check_layout = |layout: FileLayout| async move {
            let name = format!("--seed {}: {layout:?}", self.seed);
            let (device, mutation_count) = (harness.device.clone(), self.mutations);
            let check = check_generated_file(layout, device, mutation_count, test_report.clone());
            test_report.record_outcome(name, harness.spawn_with_timeout(check).await);
        };
        let layouts = layouts
            .into_iter()
            .take(self.file_count.unwrap_or(usize::MAX));
        harness.run_concurrently(layouts.map(check_layout)).await;
        ensure!(
            test_report.get_counter(RESIDENT) > 0,
            "no query read a resident column"
        );
        Ok(())
    }
}

/// Half of the mutants have corrupt stored bytes, and half a page that is corrupt when decompressed.
async fn check_generated_file(
    layout: FileLayout,
    device: String,
    mutation_count: u64,
    test_report: Arc<TestReport>,
) -> TestResult {
    let (directory, mut rng) = (tempfile::tempdir()?, StdRng::seed_from_u64(layout.seed));
    let path = directory.path().join("intact.parquet");
    layout.write_file(&path, &mut rng)?;
    let (original, page_ranges) = (fs::read(&path)?, corrupt::list_page_ranges(&path)?);
    let chunk = chunk::ColumnChunk::read_first_chunk(&path)?;
    let mutants = (0..mutation_count).map(|index| {
        let bytes = match index % 2 {
            0 => corrupt::corrupt_stored_bytes(&original, &page_ranges, &mut rng),
            _ => corrupt::corrupt_decompressed_page(&chunk, &mut rng).encode_file()?,
        };
        Ok((format!("mutant-{index}"), bytes))
    });
    compare_corrupt_files(mutants, &device, &test_report).await?;
    let decode_path = compare_intact_file(&path, &device, &test_report).await?;
    ensure!(
        decode_path == DEVICE_DECODED,
        "the intact file was {decode_path}"
    );
    Ok(())
}

/// Returns the byte range of each column chunk of the file at `path`.
pub fn list_column_chunk_ranges(path: &Path) -> TestResult<Vec<Range<usize>>> {
    let footer = ParquetMetaDataReader::new().parse_and_finish(&fs::File::open(path)?)?;
    let chunks = footer.row_groups().iter().flat_map(|group| group.columns());
    let ranges = chunks.map(|chunk| chunk.byte_range());
    let ranges = ranges.map(|(start, length)| start as usize..(start + length) as usize);
    Ok(ranges.filter(|range| !range.is_empty()).collect())
}

/// For each of `seeds`, corrupts a page of the file at `path`, and requires the baseline's rows or
/// the baseline's error.
pub async fn check_mutants(
    path: &Path,
    device: &str,
    seeds: Range<u64>,
    test_report: &TestReport,
) -> TestResult {
    let original = fs::read(path)?;
    let page_ranges = corrupt::list_page_ranges(path).unwrap_or_default();
    if page_ranges.is_empty() {
        return Ok(());
    }
    let mutants = seeds.map(|seed| {
        let mut rng = StdRng::seed_from_u64(seed);
        let bytes = corrupt::corrupt_stored_bytes(&original, &page_ranges, &mut rng);
        Ok((format!("mutant-{seed}"), bytes))
    });
    compare_corrupt_files(mutants, device, test_report).await
}
