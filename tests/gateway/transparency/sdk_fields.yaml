# What becomes of each field of the SDKs' types that the gateway does not pass on as it is, and why.
#
# Each section has outcomes, each outcome has reasons, and each reason has the fields that it explains. A field is named
# by its path, with the `type` of each object in brackets, and `*` stands for anything. `unknown` means that it passes
# only by the default for unknown types. Requests are walked on the kinds `openai` and `anthropic`, on a shared account.

chat requests:
  rewritten:
    The upstream has its own name for the model: .model
    A hint becomes one that no other partition can have: .prompt_cache_key .safety_identifier .user
    A sealed id is opened: .audio.voice.id .messages.audio.id *.file_id
  dropped:
    It changes the operator's price, so it needs `allow_fields`: .service_tier
    The padding that it asks for is never passed on: .stream_options.include_obfuscation
    The SDK does not say what these objects hold, and only a tool's type and name are kept: "*.allowed_tools.tools"

chat replies:
  rewritten:
    The gateway gives its own: .id .model
    An id is sealed: "*.audio.id"
    It shows when the upstream finished: "*.audio.expires_at"
    It is the sum of the counts shown: .usage.total_tokens
  dropped:
    It tells of the cache, and is shown only with `signals` set to `show`: .usage.prompt_tokens_details
    It tells which of the provider's servers answered: .service_tier .system_fingerprint
    It belongs to a stored completion, which no tenant can read back: .metadata
  unknown:
    Its keys are categories, which change with the model: .moderation

chat events:
  rewritten:
    The gateway gives its own: .id .model
    An id is sealed: "*.audio.id"
    It shows when the upstream finished: "*.audio.expires_at"
  dropped:
    It tells which of the provider's servers answered: .service_tier .system_fingerprint
    It is random padding: .obfuscation
    It comes in a last chunk of its own, if the request asked for it: .usage
  unknown:
    Its keys are categories, which change with the model: .moderation

responses requests:
  rewritten:
    The upstream has its own name for the model: .model
    A hint becomes one that no other partition can have: .prompt_cache_key .safety_identifier .user
    A sealed id is opened: >
      *.id *.file_id *.file_ids *.container *.container_id *.vector_store_ids *.tunnel_id *.skill_id
      *.approval_request_id .conversation .previous_response_id .background_options.continuation_id
  refused:
    It names a connector of the operator's account: "*[mcp].connector_id"
    It asks how the cache served another request: .prompt_cache_options.comparison_response_id
  dropped:
    It changes the operator's price, so it needs `allow_fields`: .service_tier
    It chooses storage on the operator's account: .storage_routing
    Truncation could cut the marker off: .truncation
    The SDK sends it as a header, which passes: .betas
  unknown:
    The SDK does not say what these objects hold: .tool_choice[allowed_tools]

responses replies:
  rewritten:
    The gateway gives its own: .created_at .model
    An id is sealed: &sealed >
      *.id *.file_id *.file_ids *.container *.container_id *.vector_store_ids *.tunnel_id *.skill_id *.connector_id
      *.approval_request_id
    It tells of the cache: .usage.input_tokens_details.cached_tokens .usage.input_tokens_details.cache_write_tokens
    It is the sum of the counts shown: .usage.total_tokens
  refused:
    The reply becomes an error: .error
  dropped:
    It names a user of the operator's account: "*.created_by"
    It shows when the upstream finished: .completed_at
    It tells of the cache: >
      .prompt_cache_diagnostics* .prompt_cache_options .usage.input_tokens_details.cache_write_tokens_details
      .tool_usage.image_gen.cached_*
    It repeats a setting that is the operator's to choose: .service_tier .truncation .prompt
    A compaction repeats none of its request's settings: .image .safety_identifier

responses events:
  rewritten:
    A gap in the upstream's numbers would show what was left out: "*.sequence_number"
    An id is sealed: *sealed
    An item's id is sealed: "*.item_id"
  refused:
    The reply becomes an error: "[error] [response.failed]"
  dropped:
    It names a user of the operator's account: "*.created_by"
    It is random padding: "*.obfuscation"
    The whole response is no one agent's: >
      [response.created].agent [response.queued].agent [response.in_progress].agent [response.completed].agent
      [response.incomplete].agent

messages requests:
  rewritten:
    The upstream has its own name for the model: .model
    A hint becomes one that no other partition can have: .metadata.user_id
    A sealed id is opened: "*.file_id .container .container.id *.skill_id"
  refused:
    It calls another model at the operator's cost, so it needs `allow_types`: "*[advisor_20260301]"
    The provider would keep a server's tools for the account: "*[mcp_toolset] .mcp_servers[url]"
    It names state that no tenant can be shown to own: .thread* .fallback_credit_token
  dropped:
    It changes the operator's price, so it needs `allow_fields`: .service_tier .speed
    It chooses who pays: .billing_policy* .user_profile_id .workspace_id
    It would reach models that the tenant's policy does not list: .fallbacks
    It asks how the cache served the request: .diagnostics
    It stores state that no tenant could later be shown to own: .resumption*
    The SDK sends it as a header, which passes: .betas

messages replies:
  rewritten:
    The gateway gives its own: "[message].model [message].id"
    An id is sealed: "*.file_id *.container.id *.skill_id"
    It shows when the upstream finished: "*.container.expires_at"
    It tells of the cache: "*.usage.cache_creation_input_tokens *.usage.cache_read_input_tokens"
  dropped:
    It tells of the cache: "*.diagnostics *.usage.cache_creation *.usage.iterations*"
    It tells of the operator's account: "*.usage.inference_geo *.usage.service_tier *.usage.speed"
    It belongs to fallbacks and resumption, which no request can ask for: &unasked >
      *.fallback_credit_token *.fallback_has_prefill_claim *.recommended_model *.resumption* *.usage.fallback_credit
    The count is given alone: .context_management
  unknown:
    They occur only where the operator has allowed them: &allowed "*[advisor_20260301] *[mcp_toolset]"

messages events:
  rewritten:
    An id is sealed: "*.file_id *.container.id *.skill_id"
    It shows when the upstream finished: "*.container.expires_at"
    It tells of the cache: "*.usage.cache_creation_input_tokens *.usage.cache_read_input_tokens"
  dropped:
    It tells of the cache: "*.usage.iterations*"
    It belongs to fallbacks and resumption, which no request can ask for: *unasked
  unknown:
    They occur only where the operator has allowed them: *allowed
