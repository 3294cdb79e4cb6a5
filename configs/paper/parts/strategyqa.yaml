extends: table4.yaml
data: strategyqa
ood: [commonsenseqa, socialiqa, winogrande]
