//! A memory pool that reserves from the session's pool, so that one limit bounds both libraries.

use std::fmt;
use std::sync::Arc;

use datafusion::common::{human_readable_size, resources_datafusion_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use parking_lot::Mutex;

use crate::PlanRef;
use crate::foreign_reservation::{ForeignReservation, ForeignTaskContext};

/// A foreign reservation is slow to create, so memory is reserved in blocks of this fraction of the
/// limit. Fewer than two blocks are unused at any time.
const BLOCKS_PER_LIMIT: usize = 64;
const MIN_BLOCK_BYTES: usize = 4096;

#[derive(Debug, Default)]
struct PoolState {
    consumer_count: usize,
    /// The total size of the reservations of this library's consumers.
    used_bytes: usize,
    blocks: Vec<ForeignReservation>,
    /// The sum of the sizes of `blocks`.
    block_bytes: usize,
}

impl PoolState {
    /// Releases blocks for as long as the others cover `required_bytes`.
    fn release_blocks(&mut self, required_bytes: usize) {
        while let Some(block) =
            (self.blocks).pop_if(|block| self.block_bytes - block.byte_count >= required_bytes)
        {
            self.block_bytes -= block.byte_count;
        }
    }
}

/// Grants a reservation only once the `datafusion` package's pool has granted as much.
#[derive(Debug)]
pub struct SharedMemoryPool {
    limit: usize,
    cross_join: PlanRef,
    context: Arc<ForeignTaskContext>,
    state: Mutex<PoolState>,
}

impl SharedMemoryPool {
    /// Reserves from the pool of `context`, whose size is about `limit` bytes. `cross_join` is as
    /// for [`ForeignReservation::try_new`].
    pub fn new(limit: usize, cross_join: PlanRef, context: Arc<ForeignTaskContext>) -> Self {
        Self {
            limit,
            cross_join,
            context,
            state: Mutex::default(),
        }
    }

    fn get_block_size(&self) -> usize {
        (self.limit / BLOCKS_PER_LIMIT).max(MIN_BLOCK_BYTES)
    }

    /// Adds blocks until they cover `required_bytes`. After an error, those added so far remain.
    fn reserve_blocks(&self, state: &mut PoolState, required_bytes: usize) -> Result<()> {
        let reserve_block =
            |byte_count| ForeignReservation::try_new(byte_count, &self.cross_join, &self.context);
        while state.block_bytes < required_bytes {
            let missing_bytes = required_bytes - state.block_bytes;
            let block = match reserve_block(self.get_block_size()) {
                Err(_) if missing_bytes < self.get_block_size() => reserve_block(missing_bytes),
                result => result,
            }?;
            state.block_bytes += block.byte_count;
            state.blocks.push(block);
        }
        Ok(())
    }
}

impl fmt::Display for SharedMemoryPool {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for SharedMemoryPool {
    fn name(&self) -> &'static str {
        "shared"
    }

    fn register(&self, _: &MemoryConsumer) {
        self.state.lock().consumer_count += 1;
    }

    fn unregister(&self, _: &MemoryConsumer) {
        let mut state = self.state.lock();
        state.consumer_count -= 1;
        if state.consumer_count == 0 {
            state.release_blocks(0);
        }
    }

    fn grow(&self, _: &MemoryReservation, additional: usize) {
        let mut state = self.state.lock();
        state.used_bytes += additional;
        let required_bytes = state.used_bytes;
        // `grow` may exceed the limit. It then reserves the available blocks, and `try_grow` fails.
        self.reserve_blocks(&mut state, required_bytes).ok();
    }

    fn shrink(&self, _: &MemoryReservation, shrink: usize) {
        let mut state = self.state.lock();
        state.used_bytes -= shrink;
        let required_bytes = state.used_bytes + self.get_block_size();
        state.release_blocks(required_bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        let mut state = self.state.lock();
        let used_bytes = state.used_bytes;
        let required_bytes = used_bytes.saturating_add(additional);
        let Err(error) = self.reserve_blocks(&mut state, required_bytes) else {
            state.used_bytes = required_bytes;
            return Ok(());
        };
        state.release_blocks(used_bytes);
        Err(match error {
            // The foreign message would name the cross join as the consumer.
            DataFusionError::ResourcesExhausted(_) => resources_datafusion_err!(
                "Failed to allocate additional {} for {} with {} already allocated for this \
                 reservation: the session's memory pool is full",
                human_readable_size(additional),
                reservation.consumer().name(),
                human_readable_size(reservation.size())
            ),
            error => error,
        })
    }

    fn reserved(&self) -> usize {
        self.state.lock().used_bytes
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.limit)
    }
}
