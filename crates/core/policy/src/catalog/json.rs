//! Parses an upstream's JSON, preserving digits and key order.

use std::fmt;

use foldhash::HashSet;
use serde::de::{Deserializer as _, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::location::SourceSpan;
use crate::yaml::{MAX_DEPTH, NodeKind, YamlTree};

/// Converts a definition to a YAML tree. Returns `None` if it has a duplicate key, an unpaired
/// surrogate, or nesting beyond [`MAX_DEPTH`].
pub(super) fn to_tree(definition: &RawValue) -> Option<YamlTree<'static>> {
    let mut tree = YamlTree::default();
    // The file's root and the section's list take two levels.
    push_value(&mut tree, definition, MAX_DEPTH - 2)?;
    Some(tree)
}

fn push_value(tree: &mut YamlTree<'_>, json: &RawValue, remaining_depth: usize) -> Option<()> {
    const SPAN: SourceSpan = SourceSpan::START;
    let text = json.get();
    match text.bytes().next()? {
        b'{' | b'[' if remaining_depth == 0 => return None,
        b'{' => {
            let (members, mut keys) = (parse_members(json)?, HashSet::default());
            let map = tree.open_collection(NodeKind::Map, SPAN);
            for (key, child) in &members {
                keys.insert(key).then_some(())?;
                tree.push_scalar(NodeKind::String, key, SPAN);
                push_value(tree, child, remaining_depth - 1)?;
            }
            tree.close_collection(map, SPAN.end, 2 * members.len());
        }
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
            let list = tree.open_collection(NodeKind::List, SPAN);
            items.iter().try_for_each(|item| push_value(tree, item, remaining_depth - 1))?;
            tree.close_collection(list, SPAN.end, items.len());
        }
        b'"' => {
            tree.push_scalar(NodeKind::String, &serde_json::from_str::<String>(text).ok()?, SPAN);
        }
        b'n' => tree.push_scalar(NodeKind::Null, text, SPAN),
        b't' => tree.push_scalar(NodeKind::True, text, SPAN),
        b'f' => tree.push_scalar(NodeKind::False, text, SPAN),
        _ => tree.push_scalar(NodeKind::Number, text, SPAN),
    }
    Some(())
}

/// Returns the string value of `key`, if `object` has that key exactly once.
pub(super) fn find_unique_string(object: &RawValue, key: &str) -> Option<String> {
    let mut values = parse_members(object)?.into_iter().filter(|(name, _)| name == key);
    let (_, value) = values.next().filter(|_| values.next().is_none())?;
    serde_json::from_str(value.get()).ok()
}

fn parse_members(object: &RawValue) -> Option<Vec<(String, &RawValue)>> {
    struct MembersVisitor;

    impl<'de> Visitor<'de> for MembersVisitor {
        type Value = Vec<(String, &'de RawValue)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }

    serde_json::Deserializer::from_str(object.get()).deserialize_map(MembersVisitor).ok()
}

/// Returns `json` without whitespace between tokens.
pub(super) fn strip_whitespace(json: &RawValue) -> String {
    let (mut is_in_string, mut is_escaped) = (false, false);
    let is_retained = |c: &char| {
        is_in_string ^= *c == '"' && !is_escaped;
        is_escaped = *c == '\\' && !is_escaped;
        is_in_string || !c.is_ascii_whitespace()
    };
    json.get().chars().filter(is_retained).collect()
}
