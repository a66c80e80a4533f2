//! Upstream MCP servers and their mappings.

use serde_json::{Value as Json, json};

use super::{
    DraftTool, FixedValue, Id, InstructionsOverride, Name, PolicyDuration, ToolAnnotations,
    Transport,
};
use crate::location::Spanned;
use crate::read::{
    FromYaml, List, Map, OneOrMany, ReadContext, SchemaDefinitions, keywords, record, text,
};

record! {
    /// An MCP server. Only mapped tools, prompts and resources are exposed.
    pub struct Upstream {
        /// The prefix of the upstream's exposed names, as in `github__get_issue`.
        id: Spanned<Id>,
        /// The transport.
        transport: Spanned<Transport>,
        /// The timeout for a call without a response or progress: `5m` by default, at most `1h`.
        timeout: Spanned<PolicyDuration> = PolicyDuration::from_minutes(5),
        /// The account used for discovery. Without one, no secret is sent.
        discover_as as "discoverAs": Option<Spanned<Name>>,
        /// The client features that the upstream may request. By default, `[elicitation]`.
        client: List<ClientFeature> = vec![ClientFeature::Elicitation.into()],
        /// The scope of a process or session. By default, one for each `caller`.
        isolation: Spanned<Isolation> = Isolation::Caller,
        /// The maximum number of concurrent processes. By default, one for each 128 MiB of memory above 1 GiB.
        max_processes as "maxProcesses": Option<Spanned<u64>>,
        /// The idle timeout of a process or session. By default, `10m`.
        idle: Spanned<PolicyDuration> = PolicyDuration::from_minutes(10),
        /// Text that replaces the server's instructions, or `false` to send clients none.
        instructions: Option<InstructionsOverride>,
        /// The tools to expose.
        tools: List<Tool> = Vec::new(),
        /// The prompts to expose.
        prompts: List<Prompt> = Vec::new(),
        /// The resources to expose.
        resources: List<Resource> = Vec::new(),
    }
}

impl Upstream {
    /// Returns the exposed name, `upstream__local_name`, of a tool or prompt.
    pub fn format_exposed_name(&self, local_name: &str) -> String {
        format!("{}__{local_name}", self.id)
    }

    /// Returns whether each call of `tool` requires an idempotency key.
    pub fn requires_idempotency_key(&self, tool: &Tool) -> bool {
        tool.idempotency.is_some()
            || (self.transport.value == Transport::Drafts
                && DraftTool::from_name(&tool.name).is_some_and(DraftTool::is_mutating))
    }
}

keywords! {
    /// A client feature that a server may request during a call.
    pub enum ClientFeature {
        Elicitation = "elicitation",
        Sampling = "sampling",
        Roots = "roots",
    }
}

keywords! {
    pub enum Isolation {
        /// A process or session for each principal and account.
        Caller = "caller",
        /// One process or session for all callers of an account.
        Account = "account",
    }
}

record! {
    /// Exposes a tool as part of a capability.
    pub struct Tool {
        /// The name on the upstream.
        name: Spanned<Name>,
        /// The id of the mapped capability.
        capability: Spanned<Name>,
        /// An alias, which replaces `name` in the exposed name.
        alias as "as": Option<Spanned<Name>>,
        /// The JSON pointers of the capability's parameters in the arguments. By default, top-level
        /// keys of the same names.
        parameters: Spanned<Map<ParameterBinding>> = Map::default(),
        /// With `required`, each call must include an `idempotencyKey`, so that a retry executes at
        /// most once.
        idempotency: Option<Spanned<Idempotency>>,
        /// Replaces the upstream's description.
        description: Option<String>,
        /// Replaces all of the upstream's annotations.
        annotations: Option<Box<ToolAnnotations>>,
        /// Arguments that the gateway sets on every call. They are removed from the tool's schema,
        /// and a caller cannot override them.
        fixed: Map<FixedValue> = Map::default(),
    }
}

keywords! {
    pub enum Idempotency {
        Required = "required",
    }
}

impl Tool {
    /// Returns the exposed name without the upstream prefix.
    pub fn get_local_name(&self) -> &Spanned<Name> {
        self.alias.as_ref().unwrap_or(&self.name)
    }
}

record! {
    /// Exposes a prompt as part of a capability.
    pub struct Prompt {
        /// The name on the upstream.
        name: Spanned<Name>,
        /// The id of the mapped capability.
        capability: Spanned<Name>,
        /// An alias, which replaces `name` in the exposed name.
        alias as "as": Option<Spanned<Name>>,
        /// Replaces the upstream's description.
        description: Option<String>,
    }
}

impl Prompt {
    /// Returns the exposed name without the upstream prefix.
    pub fn get_local_name(&self) -> &Spanned<Name> {
        self.alias.as_ref().unwrap_or(&self.name)
    }
}

record! {
    /// Exposes one resource, or all under a prefix, as part of a capability.
    pub struct Resource {
        /// The exact URI of one resource.
        uri: Option<Spanned<Name>>,
        /// A URI prefix, matched at segment boundaries.
        uri_prefix as "uriPrefix": Option<Spanned<Name>>,
        /// The id of the mapped capability.
        capability: Spanned<Name>,
        /// Replaces the upstream's description of the resource at `uri`.
        description: Option<String>,
    }
    where
        KeyRule::Requires("description", "uri"),
        KeyRule::AtLeastOne(&["uri", "uriPrefix"]),
        KeyRule::AtMostOne(&["uri", "uriPrefix"]),
}

/// The binding of a parameter to a tool's arguments.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ParameterBinding {
    /// The parameter is unbound, and conditions on it always hold.
    #[default]
    None,
    Arguments(OneOrMany<ArgumentPointer>),
}

impl FromYaml for ParameterBinding {
    fn read(input: ReadContext<'_>) -> Self {
        match input.node.as_text() {
            Some("none") => Self::None,
            _ => Self::Arguments(OneOrMany::read(input)),
        }
    }

    fn build_schema(definitions: &mut SchemaDefinitions) -> Json {
        json!({ "anyOf": [{ "const": "none" }, OneOrMany::<ArgumentPointer>::build_schema(definitions)] })
    }
}

text! {
    /// A JSON pointer (RFC 6901) into a call's arguments.
    ArgumentPointer as "Pointer",
    "a JSON pointer such as `/repo/owner`",
    |pointer| pointer.starts_with('/') && pointer.split('~').skip(1).all(|rest| rest.starts_with(['0', '1'])),
    { "type": "string", "pattern": "^/([^~]|~[01])*$" }
}
