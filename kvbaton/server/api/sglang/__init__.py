"""SGLang's own routes, which trainers call: `/generate`, and those that steer the deployment."""
