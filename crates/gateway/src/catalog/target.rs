//! The resolved target of a call, and the checks of its arguments.

use std::sync::Arc;

use mcpizer_openapi::HttpOperation;
use mcpizer_policy_engine::{Mapping, MappingKind};
use mcpizer_protocol::headers::MirroredArguments;

use super::search::SearchAccess;
use crate::argument_schema::{ArgumentError, ArgumentSchema};
use crate::builtin::BuiltinUpstream;
use crate::idempotency_key::{KEY_ARGUMENT_NAME, KeyArgumentMode};

/// How a tool must be called, according to its definition and its mapping.
pub(crate) struct ToolSettings {
    /// The arguments that the gateway mirrors into headers for the upstream.
    pub(crate) mirrored_arguments: MirroredArguments,
    /// The arguments that a client mirrors, which exclude the fixed ones.
    pub(crate) exposed_mirrored_arguments: MirroredArguments,
    pub(crate) requires_task: bool,
    /// The method, path and encoding of the tool, if its upstream is a REST API.
    pub(crate) http_operation: Option<Box<HttpOperation>>,
    pub(crate) search_access: SearchAccess,
    pub(super) key_argument_mode: KeyArgumentMode,
    /// `None` unless the schema is pinned and forbids something.
    pub(super) argument_schema: Option<ArgumentSchema>,
    /// The upstream's `inputSchema`, if the policy has approvals.
    pub(super) input_schema_json: Option<Box<str>>,
    pub(super) builtin: Option<Arc<dyn BuiltinUpstream>>,
}

/// The mapping and the upstream of a [`CallTarget`](crate::call_target::CallTarget).
#[derive(Clone, Copy)]
pub(crate) struct ResolvedTarget<'a> {
    pub(crate) mapping: &'a Mapping,
    pub(crate) upstream: &'a str,
    pub(crate) tool: Option<&'a ToolSettings>,
}

impl<'a> ResolvedTarget<'a> {
    /// Returns whether the target is an MCP Apps view, and `mapping` the tool that it belongs to.
    pub(crate) fn is_view(&self) -> bool {
        self.tool.is_none() && self.mapping.kind == MappingKind::Tool
    }

    pub(crate) fn get_key_argument_mode(&self) -> KeyArgumentMode {
        self.tool.map_or(KeyArgumentMode::Ignored, |tool| tool.key_argument_mode)
    }

    /// Fails if `arguments` has one that the tool's pinned schema forbids, or that its REST
    /// operation cannot encode.
    pub(crate) fn check_arguments(&self, arguments: Option<&str>) -> Result<(), ArgumentError> {
        if let Some(operation) = self.tool.and_then(|tool| tool.http_operation.as_ref()) {
            operation.encode_request(arguments.unwrap_or("{}"), self.get_removed_argument())?;
        }
        let schema = self.tool.and_then(|tool| tool.argument_schema.as_ref());
        let Some((schema, arguments)) = schema.zip(arguments) else { return Ok(()) };
        schema.check_arguments(arguments, self.get_removed_argument())
    }

    /// Fails if the tool's schema, pinned or discovered, certainly rejects `arguments`.
    ///
    /// This compiles the schema, so it is only for a call that is about to request an approval.
    pub(crate) fn validate_arguments(&self, arguments: Option<&str>) -> Result<(), ArgumentError> {
        let schema_json = self.tool.and_then(|tool| tool.input_schema_json.as_deref());
        let Some(schema) = schema_json.and_then(ArgumentSchema::compile_validator) else {
            return Ok(());
        };
        match schema.check_arguments(arguments.unwrap_or("{}"), self.get_removed_argument()) {
            Err(ArgumentError::BudgetExceeded) => Ok(()),
            result => result,
        }
    }

    /// Returns the name of the argument that is not sent upstream.
    fn get_removed_argument(&self) -> Option<&'static str> {
        (self.get_key_argument_mode() == KeyArgumentMode::Removed).then_some(KEY_ARGUMENT_NAME)
    }

    /// Returns the tool's implementation, if the gateway serves it itself.
    pub(crate) fn get_builtin(&self) -> Option<&'a dyn BuiltinUpstream> {
        self.tool?.builtin.as_deref()
    }
}
