"""`make test-arm` loads this plugin, because an example takes about thirty times as long under emulation."""

from hypothesis import is_hypothesis_test, settings

MOST_EXAMPLES = 15


def pytest_collection_modifyitems(items):
    for test in filter(is_hypothesis_test, {item.function for item in items}):
        # A profile cannot overrule a test's own settings, and Hypothesis has no public way to.
        own = test._hypothesis_internal_use_settings
        test._hypothesis_internal_use_settings = settings(
            own, max_examples=min(own.max_examples, MOST_EXAMPLES)
        )
