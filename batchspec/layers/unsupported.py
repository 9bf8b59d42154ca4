"""How a layer says that it cannot follow a config."""


class UnsupportedSetting(Exception):
    """Its message is the setting, such as `hidden_act='relu'`.

    A target then runs on the Transformers backend. A draft head has no other path, and is refused.
    """
