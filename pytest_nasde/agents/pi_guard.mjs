// An extension that holds pi to the variant, before its first request.
const UNUSABLE = 78;

function insist(option, actual) {
  const place = process.argv.indexOf(option);
  if (place < 0 || process.argv[place + 1] === actual) return;
  console.error(`For ${option} ${process.argv[place + 1]}, pi would use ${actual}. Name that, or declare the model in ~/.pi/agent/models.json`);
  process.exit(UNUSABLE);
}

export default (pi) => {
  pi.on("before_agent_start", ({ systemPromptOptions: options }, { cwd, model }) => {
    // It takes the model whose name is most like the given one, and the nearest effort that this model has.
    insist("--model", model.id);
    insist("--thinking", pi.getThinkingLevel());
    // It reads instructions in every folder above the working directory, even beyond the repository.
    const folders = [cwd, process.env.PI_CODING_AGENT_DIR];
    options.contextFiles = options.contextFiles.filter(({ path }) => folders.some((own) => path.startsWith(own.replace(/\/?$/, "/"))));
  });
};
