package edu.anu.spice;

import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.ArrayBlockingQueue;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.json.simple.JSONValue;

/**
 * Parses and scores captions on all cores. The package is SPICE's own, whose parser rules are protected.
 *
 * <p>A request is a line of JSON: [caption, [the reference tuples of an image, ...]]. Its answer is the line
 * = {"tuples": the caption's, or null if SPICE's rules fail on it, "scores": [an F-score for each image]}.
 */
public final class Spice {
    private static final int MOST_THREADS = 16;
    private static final int MOST_WAITING = 1024;

    private final CaptionAnnotator annotator;
    private final SpiceParser rules;

    private Spice() {
        CompletableFuture<SpiceParser> loading = CompletableFuture.supplyAsync(() -> new SpiceParser(null, 1, true));
        annotator = new CaptionAnnotator();
        rules = loading.join();
        // A broken install must stop the run here, and not pass for a caption that the rules fail on.
        rules.parseAnnotation(annotator.annotate("a dog with its ball", false));
    }

    public static void main(String[] arguments) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
            System.err.println(error);
            Runtime.getRuntime().halt(1);
        });
        System.setOut(System.err);
        Spice spice = new Spice();
        int threads = Math.min(spice.annotator.affordableThreads(), MOST_THREADS);
        ExecutorService pool = Executors.newFixedThreadPool(threads);
        BlockingQueue<Future<String>> answers = new ArrayBlockingQueue<>(MOST_WAITING);
        new Thread(() -> submitRequests(spice, pool, answers)).start();

        // Unlike System.out, this stream fails when nobody reads it, so the process ends with its parent.
        OutputStream out = new FileOutputStream(FileDescriptor.out);
        for (String answer = answers.take().get(); answer != null; answer = answers.take().get()) {
            out.write(("= " + answer + "\n").getBytes(StandardCharsets.UTF_8));
        }
        pool.shutdown();
    }

    private static void submitRequests(Spice spice, ExecutorService pool, BlockingQueue<Future<String>> answers) {
        try (BufferedReader in = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
            for (String line = in.readLine(); line != null; line = in.readLine()) {
                String request = line;
                answers.put(pool.submit(() -> spice.answer(request)));
            }
            answers.put(CompletableFuture.completedFuture(null));
        } catch (Exception error) {
            throw new IllegalStateException(error);
        }
    }

    @SuppressWarnings("unchecked")
    private String answer(String line) throws Exception {
        List<Object> request = (List<Object>) JSONValue.parseWithException(line);
        List<List<List<String>>> images = (List<List<List<String>>>) request.get(1);
        List<ArrayList<String>> tuples = tuples((String) request.get(0), !images.isEmpty());
        List<Double> scores = new ArrayList<>();
        for (List<List<String>> references : images) {
            scores.add(tuples == null ? 0 : new Evaluation(merged(tuples), merged(references), false, true).f);
        }
        return "{\"tuples\":" + JSONValue.toJSONString(tuples) + ",\"scores\":" + scores + "}";
    }

    private List<ArrayList<String>> tuples(String caption, boolean isCandidate) {
        try {
            return rules.parseAnnotation(annotator.annotate(caption, isCandidate)).tuples;
        } catch (RuntimeException | AssertionError | StackOverflowError error) {
            return null;
        }
    }

    private TupleSet merged(List<? extends List<String>> tuples) throws ReflectiveOperationException {
        return new TupleSet(new OrderedSceneGraph(rules.synonyms, tuples));
    }
}
