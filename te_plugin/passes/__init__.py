"""The driver, the policy and fusion. They name no layer."""
