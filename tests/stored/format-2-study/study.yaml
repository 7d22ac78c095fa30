base: base.yaml
ladder: {short: {train.tokens: 320}, long: {train.tokens: 640}}
seeds: {min: 2, max: 2}
baseline: a
arms: {a: {}, b: {train.learning_rate: 0}}
