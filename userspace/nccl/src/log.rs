//! Sends braid's log lines to NCCL's logger, which filters them by `NCCL_DEBUG`.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_ulong};
use std::fmt::{self, Write};
use std::sync::{Mutex, Once};

use braid_fork::lock;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::abi::{LOG_INFO, LOG_WARN, Logger, SUBSYSTEM_INIT, SUBSYSTEM_NET};

/// `NCCL_DEBUG=INFO` shows the first by default.
const SUBSYSTEMS: c_ulong = SUBSYSTEM_INIT | SUBSYSTEM_NET;

static LOGGER: Mutex<Option<Logger>> = Mutex::new(None);

/// # Safety
/// `logger` takes the arguments of NCCL's, on any thread, for as long as the endpoint is open.
pub unsafe fn start(logger: Option<Logger>) {
    static SUBSCRIBED: Once = Once::new();
    *lock(&LOGGER) = logger;
    SUBSCRIBED.call_once(|| {
        let asked = std::env::var("BRAID_LOG").ok().filter(|text| !text.is_empty());
        let level = asked.as_ref().map_or(Ok(LevelFilter::INFO), |text| text.trim().parse());
        // This library has a copy of `tracing` to itself, so nobody else has subscribed.
        let _ = tracing::subscriber::set_global_default(ToNccl(*level.as_ref().unwrap_or(&LevelFilter::INFO)));
        if level.is_err() {
            tracing::warn!("the plugin takes only a level in BRAID_LOG, such as warn or debug; using info");
        }
    });
}

/// NCCL's logger must not be called while the process takes NCCL down.
pub fn stop() {
    *lock(&LOGGER) = None;
}

struct ToNccl(LevelFilter);

impl Subscriber for ToNccl {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.0
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.0)
    }

    fn event(&self, event: &Event<'_>) {
        let Some(logger) = *lock(&LOGGER) else { return };
        let is_warning = *event.metadata().level() == Level::WARN;
        let mut line = String::from(if is_warning { "NET/braid: warning:" } else { "NET/braid:" });
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        // NCCL keeps its last WARN as the cause of whatever fails next. So a warning goes as INFO, which few have turned on.
        let is_shown = |level: String| ["INFO", "TRACE"].iter().any(|name| level.trim().eq_ignore_ascii_case(name));
        if is_warning && !std::env::var("NCCL_DEBUG").is_ok_and(is_shown) {
            let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("{line}\n").as_bytes());
        }
        let text = |text: &str| CString::new(text.replace('\0', " ")).unwrap_or_default();
        let origin = event.metadata();
        let (line, file) = (text(&line), text(origin.file().unwrap_or("braid")));
        let level = if *origin.level() == Level::ERROR { LOG_WARN } else { LOG_INFO };
        let number = origin.line().unwrap_or(0) as c_int;
        // SAFETY: the contract of `start`. The line may hold a peer's text, so it is never the format.
        unsafe { logger(level, SUBSYSTEMS, file.as_ptr(), number, c"%s".as_ptr(), line.as_ptr()) };
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
