"""The fields of OpenAI, vLLM, SGLang and llama-server that would change a reply, and that the engine cannot follow."""

# These only rule out unlikely tokens, so they change no greedy reply.
_CUT_OFFS: dict[str, tuple[object, ...]] = {
    "top_k": (0, -1),
    "min_p": (0,),
    "top_a": (0,),
    "top_n_sigma": (0, -1),
}
# Each row has the values that ask for nothing, and the fields that they are for. A null never asks for anything.
_ROWS: tuple[tuple[tuple[object, ...], str], ...] = (
    (
        (0,),
        """presence_penalty frequency_penalty min_tokens min_new_tokens top_logprobs n_probs mirostat dry_multiplier
        xtc_probability dynatemp_range no_repeat_ngram_size""",
    ),
    ((1,), "repetition_penalty repeat_penalty length_penalty typical_p tfs_z best_of n_cmpl"),
    ((-1,), "n_predict thinking_token_budget"),
    (
        (False,),
        """echo use_beam_search include_stop_str_in_output no_stop_trim add_special_tokens return_hidden_states
        return_routed_experts return_prompt_text""",
    ),
    ((True,), "skip_special_tokens cache_prompt"),
    (
        ("", [], {}),
        """suffix chat_template logit_bias bad_words allowed_token_ids logits_processors custom_logit_processor samplers
        stop_regex structured_outputs guided_json guided_regex guided_choice guided_grammar structural_tag json_schema
        regex ebnf grammar functions audio reasoning thinking lora lora_path extra_key prompt_embeds vllm_xargs
        kv_transfer_params repetition_detection""",
    ),
    ((), "truncate_prompt_tokens max_new_tokens web_search_options"),
    # No reply is parsed for calls, so none has any.
    (("auto", "none"), "tool_choice function_call"),
    (({"type": "text"}, {}), "response_format"),
    ((["text"],), "modalities"),
    (("medium",), "verbosity"),
)
_NEUTRAL = _CUT_OFFS | {name: values for values, names in _ROWS for name in names.split()}


def changes_reply(name: str, value: object, *, is_greedy: bool) -> bool:
    """False for a field that no server knows, or that only labels a request, such as `user`."""
    if value is None or (is_greedy and name in _CUT_OFFS):
        return False
    if name in ("logprobs", "prompt_logprobs"):
        # A 0 asks for those of the chosen tokens.
        return value is not False
    return name in _NEUTRAL and value not in _NEUTRAL[name]
