//! Protobuf messages as JSON, by the `.proto` files that are given.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use prost_reflect::prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};
use serde_json::Value;

use super::case::Body;
use super::endpoint;

/// `PATH=REQUEST,RESPONSE`, for protobuf over plain HTTP.
#[derive(Clone)]
pub struct MessageTypes {
    path: String,
    request: String,
    response: String,
}

impl FromStr for MessageTypes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<MessageTypes, &'static str> {
        let parts = text.rsplit_once('=').and_then(|(path, types)| Some((path, types.split_once(',')?)));
        let (path, (request, response)) = parts.ok_or("write it like /orders/{id}=shop.Order,shop.Receipt")?;
        Ok(MessageTypes { path: path.into(), request: request.trim().into(), response: response.trim().into() })
    }
}

#[derive(Default)]
pub struct Protos {
    pool: DescriptorPool,
    named: Vec<MessageTypes>,
}

impl Protos {
    /// Imports are looked for in `includes`, and then beside each file.
    pub fn compile(files: &[PathBuf], includes: &[PathBuf], named: Vec<MessageTypes>) -> Result<Protos> {
        let whole = |paths: &[PathBuf]| paths.iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>();
        let (files, includes) = (whole(files)?, whole(includes)?);
        let mut pool = DescriptorPool::new();
        if !files.is_empty() {
            let folders = includes.iter().map(PathBuf::as_path).chain(files.iter().filter_map(|file| file.parent()));
            let compile =
                || Ok::<_, protox::Error>(protox::Compiler::new(folders)?.open_files(&files)?.descriptor_pool());
            // Only this form has the place.
            pool = compile().map_err(|error| anyhow!("cannot read the .proto files: {error:?}"))?;
        }
        let protos = Protos { pool, named };
        for name in
            protos.named.iter().flat_map(|named| [&named.request, &named.response]).filter(|name| !name.is_empty())
        {
            protos.message(name)?;
        }
        Ok(protos)
    }

    fn message(&self, name: &str) -> Result<MessageDescriptor> {
        self.pool.get_message_by_name(name).with_context(|| format!("no `--proto` file has the message `{name:.100}`"))
    }

    /// The request's and the response's. gRPC, Twirp and Connect end a path with the service and the method.
    pub fn messages_at(&self, path: &str) -> Result<Option<(String, String)>> {
        if let Some(named) = self.named.iter().find(|named| endpoint::fits(&named.path, path)) {
            return Ok(Some((named.request.clone(), named.response.clone())));
        }
        let find = |(rest, name): (&str, &str)| {
            self.pool.get_service_by_name(rest.rsplit('/').next()?)?.methods().find(|method| method.name() == name)
        };
        let Some(method) = path.rsplit_once('/').and_then(find) else { return Ok(None) };
        ensure!(
            !method.is_client_streaming() && !method.is_server_streaming(),
            "it streams; only unary calls are taken"
        );
        Ok(Some((method.input().full_name().into(), method.output().full_name().into())))
    }

    pub fn decode(&self, message: Option<&str>, bytes: &[u8]) -> Result<Body> {
        let name = message
            .context("it is protobuf of an unknown type; give `--proto FILE`, and `--message` unless it is gRPC")?;
        let decoded = DynamicMessage::decode(self.message(name)?, bytes).with_context(|| format!("it is no {name}"))?;
        // So that a zero is a value, and not another shape.
        let options = SerializeOptions::new().skip_default_fields(false).use_proto_field_name(true);
        Ok(Body::Protobuf {
            message: name.into(),
            fields: decoded.serialize_with_options(serde_json::value::Serializer, &options)?,
        })
    }

    pub fn encode(&self, message: &str, fields: &Value) -> Result<Vec<u8>> {
        let read = DynamicMessage::deserialize(self.message(message)?, fields);
        Ok(read.with_context(|| format!("its fields are no {message}"))?.encode_to_vec())
    }
}
