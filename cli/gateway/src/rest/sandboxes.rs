//! Forking, listing and removing sandboxes.

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::failure::Reply;
use super::request::{Call, Json, Named};
use super::response::{no_content, ok, reply};
use crate::error::{Result, invalid};
use crate::tree::Sandbox;

const MOST_AT_ONCE: u32 = 1000;

pub(super) fn describe(sandbox: &Sandbox) -> Result<Value> {
    let info = sandbox.info()?;
    Ok(json!({
        "id": sandbox.id.to_string(),
        "snapshot_tag": info.snapshot,
        "state": info.state,
        "failure": info.failure,
        // No guest has a named namespace, or an address that the host can dial.
        "netns": null,
        "guest_addr": "",
        "created_at_unix": info.created_unix_ms / 1000,
        "pid": info.pid,
        "memory_limit_mib": sandbox.memory_limit()?.map(|bytes| bytes.div_ceil(1 << 20)),
        "has_branched": info.branches > 0,
        "branch_count": info.branches,
    }))
}

#[derive(Deserialize)]
pub(super) struct Fork {
    snapshot_tag: String,
    n: Option<u32>,
    memory_limit_mib: Option<u32>,
}

pub(super) async fn create(call: Call, Json(request): Json<Fork>) -> Reply {
    let count = request.n.unwrap_or(1);
    if !(1..=MOST_AT_ONCE).contains(&count) {
        return Err(invalid(format_args!("n must be from 1 to {MOST_AT_ONCE}")).into());
    }
    let forking = call.work(move |call| {
        let children = call.snapshot(&request.snapshot_tag)?.fork(count)?;
        children.ids().iter().for_each(|id| call.entry.mention(id));
        children.prepare(request.memory_limit_mib)?;
        let described = children.ids().iter().map(|id| describe(&call.gateway.tree.sandbox(id)?));
        Ok((described.collect::<Result<Vec<_>>>()?, children))
    });
    let (described, children) = forking.await?;
    children.claim();
    Ok(reply(StatusCode::CREATED, &described))
}

pub(super) async fn list(call: Call) -> Reply {
    Ok(ok(&call.work(|call| call.gateway.tree.sandboxes(describe)).await?))
}

pub(super) async fn show(call: Call, Named(id): Named) -> Reply {
    Ok(ok(&call.work(move |call| describe(&call.sandbox(&id)?)).await?))
}

pub(super) async fn remove(call: Call, Named(id): Named) -> Reply {
    call.work(move |call| call.sandbox(&id)?.remove()).await?;
    Ok(no_content())
}

pub(super) async fn ping(call: Call, Named(id): Named) -> Reply {
    let info = call.work(move |call| {
        let sandbox = call.sandbox(&id)?;
        sandbox.ping()?;
        sandbox.info()
    });
    Ok(ok(&json!({ "pong": true, "pid": info.await?.pid })))
}
