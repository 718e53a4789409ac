//! Checks that serializing or splitting a plan never changes its result.

use std::convert::identity;
use std::fs;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::{
    DefaultParquetFileReaderFactory, ParquetAccessPlan,
};
use datafusion::datasource::physical_plan::{
    FileScanConfig, ParquetFileReaderFactory, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::functions_aggregate::min_max::max_udaf;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarUDF, TableType, Volatility, create_udaf, create_udf,
};
use datafusion::object_store::local::LocalFileSystem;
use datafusion::object_store::memory::InMemory;
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{Column, lit};
use datafusion::physical_expr_adapter::{PhysicalExprAdapter, PhysicalExprAdapterFactory};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion_cuda::distributed::{ConnectionOptions, Url, WorkerServer};

use super::fixture::{Dataset, Sessions, WORKER_COUNT, start_cluster};
use super::in_process::{InProcessCluster, create_worker};
use super::loopback::generate_token;
use crate::harness::{TestResult, ensure};

/// Workers run these checks on the CPU, since they test no kernel.
async fn start_cpu_cluster(dataset: &Dataset) -> TestResult<(super::LoopbackCluster, Sessions)> {
    let (cluster, sessions) = start_cluster(dataset, 0).await?;
    sessions.set_option("gpu.mode", "off")?;
    sessions.set_option("distributed.file_scan_config_bytes_per_partition", "1")?;
    Ok((cluster, sessions))
}

pub async fn csv_values_are_not_split(dataset: Arc<Dataset>) -> TestResult {
    let (_cluster, sessions) = start_cpu_cluster(&dataset).await?;
    let directory = dataset.directory.path().join("notes");
    fs::create_dir(&directory)?;
    for (name, row_count) in [("a", 2000), ("b", 31), ("c", 7), ("d", 1)] {
        let rows = (0..row_count).map(|id| format!("{id},\"{}\nthanks, all\"\n", "x".repeat(200)));
        fs::write(
            directory.join(format!("{name}.csv")),
            rows.collect::<String>(),
        )?;
    }
    let directory = directory.display();
    let create_table = |name: &str, location: &str, newlines_in_values: bool| {
        format!(
            "CREATE EXTERNAL TABLE {name} (id VARCHAR, note VARCHAR) STORED AS CSV \
            LOCATION '{directory}/{location}' OPTIONS \
            ('format.has_header' 'false', 'format.newlines_in_values' '{newlines_in_values}')"
        )
    };
    // The last is so small that DataFusion does not split it, and so needs no option.
    let tables = [
        ("one", "a.csv", true),
        ("several", "", true),
        ("small", "b.csv", false),
    ];
    for (name, location, newlines_in_values) in tables {
        sessions
            .run_script(&create_table(name, location, newlines_in_values))
            .await?;
        let sql = format!(
            "SELECT count(*), sum(length(note)), max(id) FROM (SELECT * FROM {name} \
            UNION ALL SELECT CASE WHEN o_custkey > 9 THEN o_clerk END, \
            CASE WHEN o_custkey > 9 THEN o_comment END FROM orders)"
        );
        for isolates_children in ["true", "false"] {
            sessions.set_option("distributed.children_isolator_unions", isolates_children)?;
            sessions.verify_placement(&sql, true).await?;
        }
    }
    let metrics = sessions
        .verify_query("SELECT count(*), sum(length(note)) FROM several")
        .await?;
    ensure!(
        metrics.is_nonzero_on(WORKER_COUNT, "output_rows"),
        "the workers reported {metrics:?}"
    );
    Ok(())
}

pub async fn declared_partitioning_is_kept(dataset: Arc<Dataset>) -> TestResult {
    let (_cluster, sessions) = start_cpu_cluster(&dataset).await?;
    let directory = dataset.directory.path().join("hive");
    let directory = directory.display();
    for _ in 0..3 {
        let copy = format!(
            "COPY (SELECT value AS k, (value % 4)::VARCHAR AS tag FROM range(400)) \
            TO '{directory}/' STORED AS PARQUET PARTITIONED BY (tag)"
        );
        sessions.run_script(&copy).await?;
    }
    let create_table =
        format!("CREATE EXTERNAL TABLE hive STORED AS PARQUET LOCATION '{directory}/'");
    sessions.run_script(&create_table).await?;
    let group_query = "SELECT tag, count(*), sum(k) FROM hive GROUP BY 1";
    sessions.verify_placement(group_query, true).await?;
    sessions.set_option("datafusion.optimizer.preserve_file_partitions", "1")?;
    sessions.verify_placement(group_query, false).await?;
    sessions
        .verify_query("SELECT tag, k, count(*) OVER (PARTITION BY tag) FROM hive")
        .await
        .map(drop)
}

pub async fn lossy_plans_run_locally(dataset: Arc<Dataset>) -> TestResult {
    let (_cluster, sessions) = start_cpu_cluster(&dataset).await?;
    let (path, key) = (
        dataset.get_path("encrypted"),
        "30313233343536373839303132333435",
    );
    let script = format!(
        "COPY orders TO '{path}' OPTIONS ('format.crypto.file_encryption.encrypt_footer' 'true', \
            'format.crypto.file_encryption.footer_key_as_hex' '{key}'); \
        CREATE EXTERNAL TABLE encrypted STORED AS PARQUET LOCATION '{path}' \
            OPTIONS ('format.crypto.file_decryption.footer_key_as_hex' '{key}')"
    );
    sessions.run_script(&script).await?;
    let deep_expression = format!("o_custkey{}", " + o_orderkey - o_custkey".repeat(70));
    #[rustfmt::skip]
    let queries = [
        "SELECT max(r) FROM (SELECT row_number() OVER (PARTITION BY o_custkey ORDER BY o_orderkey) r \
            FROM orders WHERE o_custkey = 7)",
        "SELECT max(r) FROM (SELECT sum(o_orderkey) OVER (PARTITION BY o_custkey) r FROM orders WHERE o_custkey = 7)",
        "SELECT count(*) FILTER (WHERE o_orderkey > (SELECT max(c_custkey + 1) FROM customer)) FROM orders",
        "SELECT o_orderkey FROM orders ORDER BY abs(o_orderkey - (SELECT max(c_custkey + 1) FROM customer)), 1 LIMIT 1",
        "SELECT max(file_row_index()) FROM orders",
        "SELECT sum(o_custkey) FROM encrypted",
        &format!("SELECT sum({deep_expression}) FROM orders"),
    ];
    for sql in queries {
        sessions.verify_placement(sql, false).await?;
    }
    let rollup_query = "SELECT o_orderstatus, count(*) FROM orders GROUP BY ROLLUP (o_orderstatus)";
    sessions.verify_placement(rollup_query, true).await?;
    sessions.set_option("distributed.partial_reduce", "true")?;
    sessions.verify_placement(rollup_query, false).await?;
    // Serialization drops the constant, which this aggregate does not depend on.
    let sql = "SELECT o_orderstatus, o_clerk, count(*) FROM orders WHERE o_orderstatus = 'F' GROUP BY 1, 2";
    sessions.verify_placement(sql, true).await
}

/// The union's cast to a nullable field is in a scan, or in a projection above another operator.
pub async fn unions_of_mixed_nullability_run_on_workers(dataset: Arc<Dataset>) -> TestResult {
    let (_cluster, sessions) = start_cluster(&dataset, WORKER_COUNT).await?;
    sessions
        .run_script(
            "CREATE TABLE non_null (k BIGINT NOT NULL); INSERT INTO non_null VALUES (1), (7)",
        )
        .await?;
    let non_null_inputs = [
        "SELECT k FROM non_null",
        "SELECT o_custkey AS k FROM orders",
        "SELECT o_custkey + 1 AS k FROM orders WHERE o_orderkey > 9",
        "SELECT 1 AS k FROM orders",
        "SELECT count(*) AS k FROM orders GROUP BY o_custkey",
    ];
    for input in non_null_inputs {
        let frame = sessions.baseline.sql(input).await?;
        ensure!(
            !frame.schema().field(0).is_nullable(),
            "{input}\nexpected a non-null column"
        );
        let sql = format!(
            "SELECT k, count(*) FROM ({input} UNION ALL SELECT nullif(l_suppkey, 7) FROM lineitem) \
            GROUP BY k"
        );
        for isolates_children in ["true", "false"] {
            sessions.set_option("distributed.children_isolator_unions", isolates_children)?;
            // A memory table is read by one task, and so is its whole union unless that is isolated.
            let is_distributed = isolates_children == "true" || !input.contains("non_null");
            sessions.verify_placement(&sql, is_distributed).await?;
        }
    }
    Ok(())
}

/// Protobuf's default recursion limit is 100 messages, and each join nests several.
pub async fn deep_plans_run_on_workers(dataset: Arc<Dataset>) -> TestResult {
    let (_cluster, sessions) = start_cpu_cluster(&dataset).await?;
    let joins = (0..24).map(|index| {
        format!("JOIN nation n{index} ON (c_custkey + {index}) % 25 = n{index}.n_nationkey ")
    });
    let sql = format!(
        "SELECT count(*) FROM customer {}",
        joins.collect::<String>()
    );
    sessions.verify_placement(&sql, true).await
}

/// A table that modifies the scan of another, as a table format with deletion vectors does.
#[derive(Debug)]
struct ModifiedTable {
    inner: Arc<dyn TableProvider>,
    modify_scan: fn(&mut FileScanConfig),
}

#[async_trait]
impl TableProvider for ModifiedTable {
    fn schema(&self) -> SchemaRef {
        self.inner.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let scan = self.inner.scan(session, projection, &[], None).await?;
        let scan = scan.downcast_ref::<DataSourceExec>();
        let config = scan.and_then(|scan| scan.data_source().downcast_ref::<FileScanConfig>());
        let mut config = config.expect("the inner table scans files").clone();
        (self.modify_scan)(&mut config);
        Ok(DataSourceExec::from_data_source(config))
    }
}

/// Reads every column as the constant 1.
#[derive(Debug)]
struct ConstantAdapter;

impl PhysicalExprAdapterFactory for ConstantAdapter {
    fn create(&self, _: SchemaRef, _: SchemaRef) -> Result<Arc<dyn PhysicalExprAdapter>> {
        Ok(Arc::new(Self))
    }
}

impl PhysicalExprAdapter for ConstantAdapter {
    fn rewrite(&self, expr: PhysicalExprRef) -> Result<PhysicalExprRef> {
        let rewritten = expr.transform_up(|expr| match expr.is::<Column>() {
            true => Ok(Transformed::yes(lit(1_i64))),
            false => Ok(Transformed::no(expr)),
        });
        Ok(rewritten?.data)
    }
}

#[derive(Debug)]
struct CustomReaderFactory(DefaultParquetFileReaderFactory);

impl ParquetFileReaderFactory for CustomReaderFactory {
    fn create_reader(
        &self,
        partition: usize,
        file: PartitionedFile,
        size_hint: Option<usize>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Result<Box<dyn AsyncFileReader + Send>> {
        self.0.create_reader(partition, file, size_hint, metrics)
    }
}

fn set_reader_factory(config: &mut FileScanConfig, factory: impl ParquetFileReaderFactory) {
    let source = config.file_source.downcast_ref::<ParquetSource>();
    let source = source.expect("the inner table is Parquet").clone();
    config.file_source = Arc::new(source.with_parquet_file_reader_factory(Arc::new(factory)));
}

fn skip_first_row_group(config: &mut FileScanConfig) {
    let mut access_plan = ParquetAccessPlan::new_all(4 * WORKER_COUNT);
    access_plan.skip(0);
    let mut file = config.file_groups[0][0].clone();
    file.extensions.insert(access_plan);
    config.file_groups = vec![vec![file].into()];
}

pub async fn customized_scans_run_locally(dataset: Arc<Dataset>) -> TestResult {
    type Modification = fn(&mut FileScanConfig);
    let (_cluster, sessions) = start_cpu_cluster(&dataset).await?;
    let cases: [(&str, Modification, bool); 5] = [
        ("unmodified", |_| {}, true),
        ("access_plan", skip_first_row_group, false),
        (
            "adapter",
            |config| config.expr_adapter_factory = Some(Arc::new(ConstantAdapter)),
            false,
        ),
        (
            "custom_reader",
            |config| {
                let factory =
                    DefaultParquetFileReaderFactory::new(Arc::new(LocalFileSystem::new()));
                set_reader_factory(config, CustomReaderFactory(factory));
            },
            false,
        ),
        (
            "other_store",
            |config| {
                let store = Arc::new(LocalFileSystem::new().with_automatic_cleanup(true));
                set_reader_factory(config, DefaultParquetFileReaderFactory::new(store));
            },
            false,
        ),
    ];
    for (name, modify_scan, is_distributed) in cases {
        let inner = sessions.baseline.table_provider("orders").await?;
        sessions
            .baseline
            .register_table(name, Arc::new(ModifiedTable { inner, modify_scan }))?;
        let sql = format!("SELECT sum(o_custkey) FROM {name}");
        sessions.verify_placement(&sql, is_distributed).await?;
    }
    Ok(())
}

fn create_constant_udf(name: &str) -> ScalarUDF {
    let body = Arc::new(|_: &[ColumnarValue]| Ok(ColumnarValue::Scalar(ScalarValue::from(7_i64))));
    create_udf(
        name,
        vec![DataType::Int64],
        DataType::Int64,
        Volatility::Immutable,
        body,
    )
}

/// Registers `abs`, `sum` and `seven`, none of which is the built-in function of that name.
fn register_functions(sessions: &Sessions) {
    let sum = create_udaf(
        "sum",
        vec![DataType::Int64],
        Arc::new(DataType::Int64),
        Volatility::Immutable,
        Arc::new(|arguments| max_udaf().accumulator(arguments)),
        Arc::new(vec![DataType::Int64]),
    );
    for context in [&sessions.baseline, &sessions.coordinator] {
        context.register_udf(create_constant_udf("abs"));
        context.register_udf(create_constant_udf("seven"));
        context.register_udaf(sum.clone());
    }
}

pub async fn user_functions_are_not_replaced_by_built_ins(dataset: Arc<Dataset>) -> TestResult {
    let options = ConnectionOptions::default().with_token(&generate_token())?;
    let mut cluster = InProcessCluster::default();
    for _ in 0..2 {
        let worker = create_worker(|mut builder| {
            let functions = builder.scalar_functions().get_or_insert_default();
            functions.push(Arc::new(create_constant_udf("seven")));
            builder
        });
        cluster
            .add_server("http", WorkerServer::try_new(worker, options.clone())?)
            .await?;
    }
    let sessions = cluster.create_sessions(&dataset, options.clone()).await?;
    register_functions(&sessions);
    let seven_query = "SELECT max(seven(o_custkey)) FROM orders";
    sessions.verify_placement(seven_query, true).await?;
    for sql in [
        "SELECT max(abs(o_custkey)) FROM orders",
        "SELECT sum(o_custkey) FROM orders",
        "SELECT sum(o_orderkey) OVER (PARTITION BY o_custkey) FROM orders",
    ] {
        sessions.verify_placement(sql, false).await?;
    }

    // The third worker does not have the function.
    let server = WorkerServer::try_new(create_worker(identity), options.clone())?;
    cluster.add_server("http", server).await?;
    let sessions = cluster.create_sessions(&dataset, options).await?;
    register_functions(&sessions);
    sessions.verify_placement(seven_query, false).await
}

/// The stores are in memory or in a directory, so nothing connects to S3.
pub async fn workers_read_only_registered_stores(dataset: Arc<Dataset>) -> TestResult {
    let options = ConnectionOptions::default().with_token(&generate_token())?;
    let parse_url = |bucket: &str| format!("s3://{bucket}").parse::<Url>();
    let store = Arc::new(LocalFileSystem::new_with_prefix(dataset.directory.path())?);
    let runtime = Arc::new(RuntimeEnv::default());
    runtime.register_object_store(&parse_url("shared")?, store.clone());
    runtime.register_object_store(&parse_url("different")?, Arc::new(InMemory::new()));
    let mut cluster = InProcessCluster::default();
    for _ in 0..2 {
        let worker = create_worker(identity).with_runtime_env(runtime.clone());
        cluster
            .add_server("http", WorkerServer::try_new(worker, options.clone())?)
            .await?;
    }
    let sessions = cluster.create_sessions(&dataset, options).await?;
    let directory = dataset.directory.path().display();
    sessions
        .run_script(&format!("COPY orders TO '{directory}/orders.csv'"))
        .await?;

    for (name, root, is_distributed) in [
        ("shared", parse_url("shared")?, true),
        ("different", parse_url("different")?, false),
        ("missing", parse_url("missing")?, false),
        ("prefixed", "file:///".parse()?, false),
    ] {
        sessions
            .baseline
            .register_object_store(&root, store.clone());
        for format in ["parquet", "csv"] {
            let location = root.join(&format!("/orders.{format}"))?;
            let sql = format!(
                "CREATE EXTERNAL TABLE {name}_{format} STORED AS {format} LOCATION '{location}'"
            );
            sessions.run_script(&sql).await?;
            let sql = format!("SELECT sum(o_custkey) FROM {name}_{format}");
            sessions.verify_placement(&sql, is_distributed).await?;
        }
    }
    Ok(())
}
