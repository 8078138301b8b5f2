//! Takes requests from `braid top` and from Prometheus, and passes each to the one loop that answers them.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use hyper::header::{ALLOW, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::runtime::Runtime;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::local;
use crate::tuning::server::{ACCEPT_RETRY, CLIENT_LIFE, CLIENTS_MAX, REQUEST_MAX};

pub(crate) enum Query {
    Metrics,
    /// A line from the local socket.
    Local(String),
}

pub(crate) enum Message {
    Wake,
    Query(Query, oneshot::Sender<String>),
}

/// It serves only while its thread is in [`wait`](Self::wait).
pub(crate) struct Server {
    runtime: Option<Runtime>,
    pub sender: UnboundedSender<Message>,
    messages: UnboundedReceiver<Message>,
}

impl Server {
    pub fn new(
        local: Option<std::os::unix::net::UnixListener>,
        http: Option<std::net::TcpListener>,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let ((sender, messages), _context) = (unbounded_channel(), runtime.enter());
        if let Some(listener) = local {
            let (listener, mut clients, sender) =
                (UnixListener::from_std(listener)?, Clients::default(), sender.clone());
            runtime.spawn(async move {
                loop {
                    let accepted = listener.accept().await;
                    clients.admit(accepted.map(|(socket, _)| serve_local(socket, sender.clone()))).await;
                }
            });
        }
        if let Some(listener) = http {
            listener.set_nonblocking(true)?;
            let (listener, mut clients, sender) =
                (TcpListener::from_std(listener)?, Clients::default(), sender.clone());
            runtime.spawn(async move {
                loop {
                    let accepted = listener.accept().await;
                    clients.admit(accepted.map(|(socket, _)| serve_http(socket, sender.clone()))).await;
                }
            });
        }
        drop(_context);
        Ok(Self { runtime: Some(runtime), sender, messages })
    }

    /// The queries that have come, once there is one, or a wake-up, or `limit` has passed.
    pub fn wait(&mut self, limit: Duration) -> Vec<(Query, oneshot::Sender<String>)> {
        let mut messages = Vec::new();
        let receive = async { timeout(limit, self.messages.recv_many(&mut messages, usize::MAX)).await };
        self.runtime.as_ref().map(|runtime| runtime.block_on(receive));
        let query = |message| if let Message::Query(query, reply) = message { Some((query, reply)) } else { None };
        messages.into_iter().filter_map(query).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // A plain drop would panic inside a caller's own runtime, which is where it happens if the thread cannot start.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Oldest first.
#[derive(Default)]
struct Clients(VecDeque<JoinHandle<()>>);

impl Clients {
    async fn admit(&mut self, client: io::Result<impl Future<Output = Option<()>> + Send + 'static>) {
        let Ok(client) = client else { return sleep(ACCEPT_RETRY).await };
        self.0.retain(|client| !client.is_finished());
        if self.0.len() == CLIENTS_MAX {
            self.0.pop_front().inspect(JoinHandle::abort);
        }
        self.0.push_back(tokio::spawn(async { drop(timeout(CLIENT_LIFE, client).await) }));
        // Each gets its turn, so that a burst of clients cannot evict each other unheard.
        tokio::task::yield_now().await;
    }
}

async fn ask(sender: &UnboundedSender<Message>, query: Query) -> Option<String> {
    let (reply, answer) = oneshot::channel();
    sender.send(Message::Query(query, reply)).ok()?;
    answer.await.ok()
}

async fn serve_local(mut socket: UnixStream, sender: UnboundedSender<Message>) -> Option<()> {
    let mut line = String::new();
    local::may_ask(&socket).then_some(())?;
    BufReader::new(&mut socket).take(REQUEST_MAX as u64).read_line(&mut line).await.ok()?;
    let answer = ask(&sender, Query::Local(line.strip_suffix('\n')?.into())).await?;
    socket.write_all(answer.as_bytes()).await.ok()
}

async fn serve_http(socket: TcpStream, sender: UnboundedSender<Message>) -> Option<()> {
    let sender = &sender;
    let respond = |request: Request<_>| async move {
        let (status, body) = match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/metrics") => {
                (StatusCode::OK, ask(sender, Query::Metrics).await.unwrap_or_default())
            }
            (&Method::GET | &Method::HEAD, _) => (StatusCode::NOT_FOUND, "braid's metrics are at /metrics\n".into()),
            _ => (StatusCode::METHOD_NOT_ALLOWED, String::new()),
        };
        let response =
            Response::builder().status(status).header(ALLOW, "GET, HEAD").header(X_CONTENT_TYPE_OPTIONS, "nosniff");
        response.header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8").body(body)
    };
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(REQUEST_MAX);
    http.serve_connection(TokioIo::new(socket), service_fn(respond)).await.ok()
}
