//! An object store wrapper that lets a scenario observe, delay or reject reads.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use futures::stream::BoxStream;

use super::parquet_fixtures::get_fixed_mtime;

/// Reports the fixed mtime for every object that is requested by path.
pub struct MockStore {
    inner: Arc<dyn ObjectStore>,
    /// Called before each request for an object's bytes. Its error fails the request.
    before_read: Box<dyn Fn() -> Result<()> + Send + Sync>,
}

impl MockStore {
    pub fn wrap(
        inner: Arc<dyn ObjectStore>,
        before_read: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Arc<dyn ObjectStore> {
        Arc::new(Self {
            inner,
            before_read: Box::new(before_read),
        })
    }
}

impl fmt::Debug for MockStore {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("MockStore")
    }
}

impl fmt::Display for MockStore {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

#[async_trait]
impl ObjectStore for MockStore {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        if !options.head {
            (self.before_read)()?;
        }
        let mut response = self.inner.get_opts(path, options).await?;
        response.meta.last_modified = get_fixed_mtime().into();
        Ok(response)
    }

    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.inner.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}
