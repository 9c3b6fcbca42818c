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
]

is_slow = re.compile("|".join(_PATTERNS)).search
