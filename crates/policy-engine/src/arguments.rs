//! A call's JSON arguments, as the parameters of its capability.

use std::cell::RefCell;
use std::sync::Arc;

use mcpizer_access::{
    AmbiguousArguments, ArgumentSource, BoundParameter, DecimalNumber, ParameterValue,
    ResolvedPaths,
};
use mcpizer_capabilities::{
    ArgumentScalar, ArgumentsError, FixedArguments, JsonPointer, RawArgument,
};
use mcpizer_policy::{self as document, ParameterBinding};
use smallvec::SmallVec;

/// The JSON pointers of each capability parameter in a tool's arguments. Empty for a parameter
/// bound to `none`. The second field has the tool's fixed arguments, which hide the caller's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ParameterBindings(
    pub(crate) Arc<[(String, Vec<JsonPointer>)]>,
    pub(crate) Option<Box<FixedArguments>>,
);

impl ParameterBindings {
    pub(crate) fn new(capability: &document::Capability, tool: Option<&document::Tool>) -> Self {
        let pointers =
            |name| match tool.and_then(|tool| tool.parameters.get(name)).map(|b| &b.value) {
                None => vec![JsonPointer::from_name(name)],
                Some(ParameterBinding::None) => Vec::new(),
                Some(ParameterBinding::Arguments(pointers)) => {
                    let mut pointers: Vec<_> =
                        pointers.iter().map(|text| JsonPointer::new(text)).collect();
                    pointers.sort();
                    pointers
                }
            };
        let fixed = tool.into_iter().flat_map(|tool| tool.fixed.iter());
        Self(
            capability.parameters.keys().map(|name| (name.to_owned(), pointers(name))).collect(),
            FixedArguments::new(fixed.map(|(name, value)| (name.as_str(), value.as_json())))
                .map(Box::new),
        )
    }

    /// Finds the value at `pointer` that the upstream receives if the caller sends `arguments`.
    pub(crate) fn find_argument<'a>(
        &'a self,
        pointer: &JsonPointer,
        arguments: &'a str,
    ) -> Result<RawArgument<'a>, ArgumentsError> {
        pointer.find_argument(self.find_fixed(pointer).map_or(arguments, FixedArguments::as_json))
    }

    /// Returns the fixed arguments, if they determine the value at `pointer`.
    pub(crate) fn find_fixed(&self, pointer: &JsonPointer) -> Option<&FixedArguments> {
        let fixed = self.1.as_deref()?;
        fixed.matches_name(pointer.as_keys().first()?).then_some(fixed)
    }

    /// Returns each parameter with its fixed values, and whether the caller supplies a value.
    pub(crate) fn list_bound_parameters(&self) -> Vec<BoundParameter<'_>> {
        let parameters = self.0.iter().map(|(name, pointers)| {
            let mut parameter = BoundParameter { name, fixed_values: Vec::new(), is_free: false };
            for pointer in pointers {
                let Some(fixed) = self.find_fixed(pointer) else {
                    parameter.is_free = true;
                    continue;
                };
                let result = pointer.find_argument(fixed.as_json()).and_then(|argument| {
                    argument.for_each_scalar(|scalar| parameter.fixed_values.push(to_value(scalar)))
                });
                parameter.fixed_values.extend(result.err().map(|_| ParameterValue::Other));
            }
            parameter
        });
        parameters.collect()
    }

    pub(crate) fn list_unbound(&self) -> Vec<String> {
        self.0
            .iter()
            .filter(|(_, pointers)| pointers.is_empty())
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub(crate) fn get_pointers(&self, parameter: &str) -> Option<&[JsonPointer]> {
        self.0.iter().find(|(name, _)| name == parameter).map(|(_, pointers)| pointers.as_slice())
    }
}

pub(crate) struct JsonArguments<'a> {
    text: &'a str,
    bindings: &'a ParameterBindings,
    /// Caches each lookup, so that the call's text is scanned once for each argument.
    cache: RefCell<SmallVec<CachedArgument<'a>, 3>>,
    resolved_paths: Option<&'a ResolvedPaths>,
}

type CachedArgument<'a> = (&'a JsonPointer, Result<RawArgument<'a>, ArgumentsError>);

impl<'a> JsonArguments<'a> {
    pub(crate) fn new(text: &'a str, bindings: &'a ParameterBindings) -> Self {
        Self { text, bindings, cache: RefCell::default(), resolved_paths: None }
    }

    pub(crate) fn with_resolved_paths(self, resolved_paths: &'a ResolvedPaths) -> Self {
        Self { resolved_paths: Some(resolved_paths), ..self }
    }

    fn find_argument(&self, pointer: &'a JsonPointer) -> Result<RawArgument<'a>, ArgumentsError> {
        let mut cache = self.cache.borrow_mut();
        if let Some((_, argument)) =
            cache.iter().find(|(cached_pointer, _)| *cached_pointer == pointer)
        {
            return *argument;
        }
        let argument = self.bindings.find_argument(pointer, self.text);
        cache.push((pointer, argument));
        argument
    }
}

impl ArgumentSource for JsonArguments<'_> {
    fn read(
        &self,
        parameter: &str,
        on_value: &mut dyn FnMut(&ParameterValue<'_>),
    ) -> Result<(), AmbiguousArguments> {
        let mut pointers = self.bindings.get_pointers(parameter).ok_or(AmbiguousArguments)?.iter();
        pointers
            .try_for_each(|pointer| {
                self.find_argument(pointer)?.for_each_scalar(|scalar| on_value(&to_value(scalar)))
            })
            .map_err(|ArgumentsError| AmbiguousArguments)
    }

    fn get_resolved_paths(&self) -> Option<&ResolvedPaths> {
        self.resolved_paths
    }
}

fn to_value(scalar: ArgumentScalar<'_>) -> ParameterValue<'_> {
    match scalar {
        ArgumentScalar::Text(text) => ParameterValue::Text(text),
        ArgumentScalar::Number(digits) => {
            DecimalNumber::parse(digits).map_or(ParameterValue::Other, ParameterValue::Number)
        }
        ArgumentScalar::Boolean(boolean) => ParameterValue::Boolean(boolean),
        ArgumentScalar::Absent => ParameterValue::Absent,
        ArgumentScalar::Other => ParameterValue::Other,
    }
}
