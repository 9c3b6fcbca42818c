"""The tests that `make test` leaves to `make test-all`, as patterns for their ids.

Most repeat a quicker test for another CLI, sandbox or seed.
"""

import re

_PATTERNS = [
    r"Test(Aider|Gemini)::test_(what_the_cli_makes|any_instruction|a_login_that|an_image_without_bash)",
    r"Test(Aider|Gemini|Codex)::test_without_the_gateway",
    r"TestAider::test_(instructions_reach|what_it_leaves|nothing_of_the_users|other_providers)",
    r"Test(OpenCode|Pi|Copilot)::test_(instructions_reach|a_server_that_does_not_start|an_image_without_bash)",
    r"::test_(a_server_in_the_clis_background_mode|what_it_leaves_outside|an_agent_that_only_searches).*docker",
    r"::test_after_a_signal_the_agent.*docker-(?!outside|\])",
    r"::test_(the_fault_is_laid|an_uninitialised_submodule|plugin_cases_run|a_sparse_checkout).*docker",
    r"::test_a_failed_review_leaves_the_verdict_and_no_score\[reply[1-9]",
    r"::test_runs_that_are_interrupted.*\[[23]\]",
    r"::test_(every_kind_of_image_is_rebuilt|claude_leaves_behind|claude_gets_the_results|shards_merge)",
    r"/(authoring|benchmark|cli|plugin|released|reviewers|trial)/.*[\[-]docker[\]-]",
    r"/hazards/test_(host_fi|host_fa|verdict_p).*[\[-]docker[\]-]",
    r"TestAider::|TestGemini::test_(?!instructions_reach|skills_and_servers)",
    r"Test(Codex|OpenCode|Pi|Copilot)::test_(a_server_in|a_background|what_it_leaves|nothing_of|any_instr|a_login)",
    r"::test_after_a_signal_the_agent.*local-(?!outside|ignored|\])",
    r"::test_runs_that_are_interrupted.*\[1\]",
    r"::test_(a_required_check_is_asked_again|eval_adds_only|eval_asks_them|ablation_says|a_merge_keeps)",
    r"::test_(a_skill_across_many|a_model_describes|the_budget_counts_agent|what_230_skills_add.*(codex|gemini))",
]

is_slow = re.compile("|".join(_PATTERNS)).search
