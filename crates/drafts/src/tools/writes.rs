//! The tools that create a revision. They return its writes, which the gateway commits with the
//! receipt.

use std::sync::Arc;

use mcpizer_gateway::ports::{BuiltinCall, BuiltinOutput};
use mcpizer_oauth_server::build_capability_check;
use mcpizer_store::{RecordWrite, Versioned};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ToolCall, build_tool_result};
use crate::edit::{TextEdit, apply_edits};
use crate::{
    ConflictResolution, Draft, DraftError, PANEL_PATH, RevisionSource, ToolArgumentError,
    run_blocking,
};

const MAX_TITLE_CHARACTERS: usize = 200;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CreateArguments {
    title: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct EditArguments {
    draft: String,
    base_revision: u32,
    edits: Vec<TextEdit>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct RestoreArguments {
    draft: String,
    revision: u32,
    base_revision: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct UpdateArguments {
    draft: String,
    base_revision: Option<u32>,
    on_conflict: Option<ConflictResolution>,
}

impl ToolCall<'_> {
    pub(super) async fn create_draft(
        &self,
        CreateArguments { title }: CreateArguments,
    ) -> Result<BuiltinOutput, DraftError> {
        let title = title.as_deref().map(str::trim).filter(|title| !title.is_empty());
        let title = title.unwrap_or("Untitled");
        let (length, limit) = (title.chars().count(), MAX_TITLE_CHARACTERS);
        if length > limit {
            return Err(ToolArgumentError::TitleTooLong { length, limit }.into());
        }
        let (storage, owner) = (self.invocation.storage, self.invocation.principal.id());
        let live = self.drafts.load_live_policy(self.store).await?;
        let mut draft = Draft::new(storage, owner, title.to_owned(), live.digest);
        let mut writes = draft.plan_revision(storage, live.text, RevisionSource::Edit).await?;
        writes.push(RecordWrite::build_create(draft.build_key(), &draft, None));
        self.build_output(&draft, writes, json!({})).await
    }

    pub(super) async fn edit_draft(
        &self,
        arguments: EditArguments,
    ) -> Result<BuiltinOutput, DraftError> {
        let EditArguments { draft, base_revision, edits } = arguments;
        let record = self.find_draft_at_revision(&draft, Some(base_revision)).await?;
        let text = record
            .value
            .read_revision(self.store, None)
            .await?
            .text
            .read_content(self.store)
            .await?;
        let text = run_blocking(move || apply_edits(&text, &edits)).await??;
        self.plan_revision(&record, &record.value.base, text.into(), RevisionSource::Edit).await
    }

    pub(super) async fn restore_draft(
        &self,
        arguments: RestoreArguments,
    ) -> Result<BuiltinOutput, DraftError> {
        let RestoreArguments { draft, revision, base_revision } = arguments;
        let record = self.find_draft_at_revision(&draft, base_revision).await?;
        let restored = record.value.read_revision(self.store, Some(revision)).await?;
        // The base is restored too; otherwise the text would silently revert the merged changes.
        let base = record.value.find_base(self.store, &restored, None).await?;
        let text = restored.text.read_content(self.store).await?;
        self.plan_revision(&record, &base, text, RevisionSource::Restore(revision)).await
    }

    pub(super) async fn update_draft(
        &self,
        UpdateArguments { draft, base_revision, on_conflict }: UpdateArguments,
    ) -> Result<BuiltinOutput, DraftError> {
        let record = self.find_draft_at_revision(&draft, base_revision).await?;
        let (draft, live) = (&record.value, self.drafts.load_live_policy(self.store).await?);
        let _permit = self.drafts.tool_check_permits.acquire().await;
        let resolve_conflict = move |_| on_conflict.unwrap_or_default();
        let merged =
            self.drafts.merge_revision(self.store, &live, draft, draft.revision, resolve_conflict);
        let Some(merged) = merged.await? else {
            let result = json!({ "updated": false, "conflicts": 0, "conflictLines": [] });
            return self.build_output(draft, Vec::new(), result).await;
        };
        let (writes, draft) = merged.plan_writes(self.invocation.storage, &live, &record).await?;
        let result = json!({ "updated": true, "conflicts": merged.conflict_count, "conflictLines": merged.marker_lines });
        self.build_output(&draft, writes, result).await
    }

    async fn find_draft_at_revision(
        &self,
        id: &str,
        revision: Option<u32>,
    ) -> Result<Versioned<Draft>, DraftError> {
        let record = self.find_draft(id).await?;
        let newest = record.value.revision;
        match revision.filter(|base_revision| *base_revision != newest) {
            Some(base_revision) => Err(DraftError::RevisionConflict { base_revision, newest }),
            None => Ok(record),
        }
    }

    /// Plans a revision, conditional on the draft's record being unchanged since it was read.
    async fn plan_revision(
        &self,
        record: &Versioned<Draft>,
        base: &str,
        text: Arc<str>,
        source: RevisionSource,
    ) -> Result<BuiltinOutput, DraftError> {
        let mut draft = record.value.clone();
        draft.set_base(base, draft.revision.saturating_add(1));
        let mut writes = draft.plan_revision(self.invocation.storage, text, source).await?;
        writes.push(record.build_replace(&draft, None));
        self.build_output(&draft, writes, json!({})).await
    }

    /// Builds the tool's output, conditional on the caller's OAuth grant still covering the
    /// capability. The object `extra_fields` is added to its result.
    async fn build_output(
        &self,
        draft: &Draft,
        mut writes: Vec<RecordWrite>,
        extra_fields: Value,
    ) -> Result<BuiltinOutput, DraftError> {
        let BuiltinCall { storage, public_url, oauth_grant, capability, .. } = *self.invocation;
        if let Some(oauth_grant) = oauth_grant {
            let check_write = build_capability_check(storage, oauth_grant, capability).await?;
            writes.push(check_write.ok_or(DraftError::GrantRevoked)?);
        }
        let note = public_url.map(|url| {
            let page = url.join(&format!("{PANEL_PATH}/{}", draft.id));
            format!(
                "The draft is not published. Once `check_draft` passes, the owner can submit the draft at {page}"
            )
        });
        let mut result = json!({ "draft": draft.id, "revision": draft.revision });
        if let (Value::Object(fields), Value::Object(extra_fields)) = (&mut result, extra_fields) {
            fields.extend(extra_fields);
        }
        let result_json = result.to_string();
        Ok(BuiltinOutput { result: build_tool_result(result_json, note.as_deref()), writes })
    }
}
