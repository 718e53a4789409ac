//! Tests of Snappy streams that common compressors do not produce. Whole files are covered by the
//! differential tests against DataFusion.

use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::snappy::SnappyDecompressor;
use crate::runtime::{DeviceId, ExecutionContext, ExecutionSettings, Gpu, PADDING_BYTES};

const FRAGMENT_BYTES: usize = 1 << 16;

fn create_context() -> ExecutionContext {
    let settings = ExecutionSettings {
        memory_limit: 1 << 30,
        chunk_rows: None,
        compile_timeout: Duration::from_secs(600),
        profile: false,
    };
    let gpu = Gpu::open(&DeviceId::Emulator("snappy".into())).unwrap();
    ExecutionContext::new(gpu, settings, Arc::default())
}

/// Generates random elements of every type, and returns them with their decompressed bytes. No
/// element crosses a multiple of `independent_size` output bytes or copies from before one.
fn generate_stream(
    rng: &mut StdRng,
    output_size: usize,
    independent_size: usize,
) -> (Vec<u8>, Vec<u8>) {
    let (mut elements, mut expected) = (Vec::new(), Vec::<u8>::new());
    while expected.len() < output_size {
        let history_size = expected.len() % independent_size;
        let remaining = (independent_size - history_size).min(output_size - expected.len());
        let max_length = [3, 12, 64][rng.random_range(0..3)];
        if history_size == 0 || rng.random_bool(0.4) {
            let max_length = if rng.random_bool(0.01) {
                3000
            } else {
                max_length
            };
            let length = rng.random_range(1..=max_length.min(remaining));
            let extra_byte_count = if length > 60 || rng.random_bool(0.1) {
                rng.random_range(2..=4)
            } else {
                0
            };
            elements.push(
                (if extra_byte_count == 0 {
                    length - 1
                } else {
                    59 + extra_byte_count
                } << 2) as u8,
            );
            elements.extend(&(length - 1).to_le_bytes()[..extra_byte_count]);
            expected.extend((0..length).map(|_| rng.random::<u8>()));
            elements.extend(&expected[expected.len() - length..]);
            continue;
        }
        let length = rng.random_range(1..=max_length.min(remaining));
        let max_offset = [2, 40, history_size][rng.random_range(0..3)];
        let offset = rng.random_range(1..=max_offset.min(history_size));
        let (tag, extra_byte_count) = match (length, offset) {
            (4..12, ..2048) => (offset >> 8 << 5 | (length - 4) << 2 | 1, 1),
            (_, ..FRAGMENT_BYTES) => ((length - 1) << 2 | 2, 2),
            _ => ((length - 1) << 2 | 3, 4),
        };
        elements.push(tag as u8);
        elements.extend(&offset.to_le_bytes()[..extra_byte_count]);
        (0..length).for_each(|_| expected.push(expected[expected.len() - offset]));
    }
    (elements, expected)
}

/// Returns the decompressed bytes, or `None` if the stream is reported as corrupt.
fn decompress_stream(
    context: &ExecutionContext,
    elements: &[u8],
    output_size: usize,
) -> Option<Vec<u8>> {
    let input = context
        .copy_to_device(&[elements, &[0; PADDING_BYTES]].concat())
        .unwrap();
    let error_word = context.allocate_zeroed(8).unwrap();
    let mut decompressor = SnappyDecompressor::new(context, [output_size].into_iter()).unwrap();
    // SAFETY: `input` is padded and outlives decompression, and `output_size` is the only declared
    // size.
    unsafe { decompressor.add_page(input.address(), elements.len(), output_size, 0) };
    // SAFETY: `error_word` holds one word.
    let output = unsafe { decompressor.decompress_pages(context, error_word.address()) }.unwrap();
    let is_valid = context.read_word(&error_word, 0).unwrap() == 0;
    is_valid.then(|| context.read_ranges(&[(&output, 0, output_size)]).unwrap()[0].to_vec())
}

#[test]
fn streams_decode_whether_or_not_their_fragments_are_independent() {
    let (context, mut rng) = (create_context(), StdRng::seed_from_u64(1));
    for (output_size, independent_size) in [
        (1, FRAGMENT_BYTES),
        (FRAGMENT_BYTES, FRAGMENT_BYTES),
        (2 * FRAGMENT_BYTES + 1, FRAGMENT_BYTES),
        (2 * FRAGMENT_BYTES, usize::MAX),
    ] {
        let (elements, expected) = generate_stream(&mut rng, output_size, independent_size);
        assert!(
            decompress_stream(&context, &elements, output_size) == Some(expected),
            "output_size={output_size}, independent_size={independent_size}"
        );
    }
}

#[test]
fn streams_of_the_wrong_size_are_corrupt() {
    let (context, mut rng) = (create_context(), StdRng::seed_from_u64(2));
    for output_size in (2..60).chain([FRAGMENT_BYTES + 9]) {
        let (elements, _) = generate_stream(&mut rng, output_size, FRAGMENT_BYTES);
        let truncated = &elements[..rng.random_range(0..elements.len())];
        assert_eq!(decompress_stream(&context, truncated, output_size), None);
        assert_eq!(
            decompress_stream(&context, &elements, output_size - 1),
            None
        );
    }
}

#[test]
fn out_of_bounds_copies_and_literals_are_corrupt() {
    let context = create_context();
    assert_eq!(
        decompress_stream(&context, &[0, 7, 1, 1], 5),
        Some(vec![7; 5])
    );
    for elements in [
        &[0, 7, 1, 0][..],
        &[0, 7, 1, 2],
        &[0, 7, 15, 255, 255, 255, 255],
        &[0, 7, 252, 255, 255, 255, 255],
    ] {
        assert_eq!(
            decompress_stream(&context, elements, 5),
            None,
            "{elements:?}"
        );
    }
}
