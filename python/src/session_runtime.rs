//! The runtime environment in which this library runs the queries of one session.

use std::sync::Arc;

use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionState, SessionStateBuilder, SessionStateDefaults, TaskContext};
use datafusion::prelude::SessionContext;
use futures::executor::block_on;
use parking_lot::Mutex;

use crate::foreign_library::ForeignLibrary;
use crate::foreign_reservation::ForeignTaskContext;
use crate::memory_pool::SharedMemoryPool;

/// Mirrors the `datafusion.runtime` settings of a session, which an optimizer rule is not passed.
pub struct SessionRuntime {
    /// Holds the settings, the spill directory and the cache of Parquet footers.
    context: SessionContext,
    /// Holds the session's own memory pool.
    foreign_context: Mutex<Arc<ForeignTaskContext>>,
    /// Created by the first query under a memory limit.
    shared_pool: Mutex<Option<Arc<dyn MemoryPool>>>,
}

impl SessionRuntime {
    /// `foreign_context` is a task context of the session.
    pub fn new(foreign_context: ForeignTaskContext) -> Self {
        // No other functions are registered, since the `datafusion` package would import them for
        // each query.
        let state = SessionStateBuilder::new()
            .with_physical_optimizer_rules(Vec::new())
            .with_higher_order_functions(SessionStateDefaults::default_higher_order_functions());
        Self {
            context: state.build().into(),
            foreign_context: Mutex::new(Arc::new(foreign_context)),
            shared_pool: Mutex::default(),
        }
    }

    /// Runs a `SET` or `RESET` of a `datafusion.runtime` setting.
    pub fn apply_setting(&self, statement: &str) -> Result<()> {
        block_on(self.context.sql(statement)).map(drop)
    }

    /// Makes later queries reserve from the pool of `foreign_context`. Setting a memory limit
    /// replaces the session's pool.
    pub fn set_foreign_context(&self, foreign_context: ForeignTaskContext) {
        let mut shared_pool = self.shared_pool.lock();
        *self.foreign_context.lock() = Arc::new(foreign_context);
        *shared_pool = None;
    }

    /// Creates a session with the options `config`, and no optimizer rules.
    pub fn create_session(&self, config: &ConfigOptions) -> Arc<SessionState> {
        let mut session = self.context.state();
        *session.config_mut().options_mut() = config.clone();
        Arc::new(session)
    }

    /// Creates a task context of `session`. Under a memory limit, its pool reserves from the
    /// foreign pool.
    pub fn create_task_context(
        &self,
        session: &SessionState,
        foreign_library: &ForeignLibrary,
    ) -> Result<Arc<TaskContext>> {
        let MemoryLimit::Finite(limit) = session.runtime_env().memory_pool.memory_limit() else {
            return Ok(session.task_ctx());
        };
        let mut shared_pool = self.shared_pool.lock();
        let memory_pool = match &*shared_pool {
            Some(pool) => pool.clone(),
            None => {
                let foreign_context = self.foreign_context.lock().clone();
                let pool = SharedMemoryPool::new(
                    limit,
                    foreign_library.plan_cross_join()?,
                    foreign_context,
                );
                shared_pool.insert(Arc::new(pool)).clone()
            }
        };
        let runtime = Arc::new(RuntimeEnv {
            memory_pool,
            ..RuntimeEnv::clone(session.runtime_env())
        });
        Ok(Arc::new(TaskContext::from(session).with_runtime(runtime)))
    }
}
