//! How a local model gets loaded.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use brim_runtime::{Model, Turn};
use futures::future::BoxFuture;

pub trait Loader: Send + Sync {
    /// The memory that the model will take. It fails for one that can't be served.
    fn bytes(&self) -> BoxFuture<'static, Result<usize>>;

    /// It must time the engine in `turn`, and block no thread that serves requests.
    fn load(&self, turn: Turn) -> BoxFuture<'static, Result<Model>>;

    /// It may block.
    fn unload(&self, _model: Model) {}
}

/// For work that both waits and blocks. It is given up if the program ends first.
pub fn on_own_thread<T: Send + 'static>(
    work: impl AsyncFnOnce() -> Result<T> + Send + 'static,
) -> BoxFuture<'static, Result<T>> {
    let ((done, result), runtime) = (
        tokio::sync::oneshot::channel(),
        tokio::runtime::Handle::current(),
    );
    // As large a stack as the main thread has, for templates and tokenizers.
    let thread = std::thread::Builder::new()
        .name("brim-load".into())
        .stack_size(8 << 20);
    let started = thread.spawn(move || drop(done.send(runtime.block_on(work()))));
    Box::pin(async move {
        started?;
        result.await.context("loading panicked")?
    })
}

/// Lends a model that is loaded already to one server after another.
#[derive(Clone)]
pub struct Lent(Arc<Mutex<Option<Model>>>);

impl Lent {
    pub fn new(model: Model) -> Self {
        Self(Arc::new(Some(model).into()))
    }

    /// It fails while a server has it, and once its engine has failed.
    pub fn take(&self) -> Result<Model> {
        let model = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        model.context("the model was not given back")
    }
}

impl Loader for Lent {
    fn bytes(&self) -> BoxFuture<'static, Result<usize>> {
        Box::pin(async { Ok(0) })
    }

    fn load(&self, _: Turn) -> BoxFuture<'static, Result<Model>> {
        Box::pin(std::future::ready(self.take()))
    }

    fn unload(&self, model: Model) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(model);
    }
}
