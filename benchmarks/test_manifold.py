import fashion_mnist
import numpy as np
import openTSNE
import pytest
import reference as ref
import skbio
import sklearn.manifold
from scipy.spatial.distance import cdist

from karhunen import PCA, TSNE, ClassicalMDS, Isomap
from karhunen.bench import data


def test_mds(timer):
    X = data.clustered(4000)
    D, peer = cdist(X, X, "cityblock"), sklearn.manifold.ClassicalMDS(metric="precomputed")
    model = timer.measure_karhunen(lambda: ClassicalMDS(metric="precomputed").fit(D))
    ratio = timer.measure_peer("scikit-learn", lambda: peer.fit(D), 1)
    for method in ("eigh", "fsvd"):

        def run_pcoa(method=method):
            return skbio.stats.ordination.pcoa(skbio.DistanceMatrix(D), method, 2)

        timer.measure_peer(f"scikit-bio {method}", run_pcoa, 1)
        timer.add_note(
            f"its error {np.abs(run_pcoa().eigvals.to_numpy() / peer.eigenvalues_ - 1).max():.0e}"
        )
    ref.assert_eigenvalues(model.eigenvalues_, peer.eigenvalues_, np.float64)
    assert ratio >= 10


def test_isomap(timer):
    X, peer = data.make_swiss_roll(4000), sklearn.manifold.Isomap(n_neighbors=10)
    model = timer.measure_karhunen(lambda: Isomap(n_neighbors=10).fit(X), rounds=3)
    ratio = timer.measure_peer("scikit-learn", lambda: peer.fit(X))
    ref.assert_eigenvalues(model.eigenvalues_, peer.kernel_pca_.eigenvalues_, np.float64)
    assert ratio >= 1


def test_landmark_isomap(timer):
    X = data.make_swiss_roll(100_000)
    t = np.hypot(X[:, 0], X[:, 2])
    model = Isomap(n_neighbors=10, n_landmarks=200)
    length = (t * np.hypot(1, t) + np.arcsinh(t)) / 2
    embedding = timer.measure_karhunen(lambda: model.fit_transform(X), 1)
    assert abs(np.corrcoef(embedding[:, 0], length)[0, 1]) > 0.999
    assert timer.measure_scratch(lambda: model.fit(X)) + model.dist_matrix_.nbytes <= 2**30


def compute_trustworthiness(X, Y, k=5):
    """scikit-learn's figure, a block at a time."""
    squares = np.square(X).sum(1)
    near = sklearn.neighbors.NearestNeighbors(n_neighbors=k).fit(Y).kneighbors()[1]
    excess = 0
    for part in np.array_split(np.arange(len(X)), 100):
        D = squares - 2 * X[part] @ X.T
        ranks = (D[:, None, :] < np.take_along_axis(D, near[part], 1)[..., None]).sum(2)
        excess += (ranks - k).clip(0).sum()
    return 1 - 2 * excess / (len(X) * k * (2 * len(X) - 3 * k - 1))


def test_tsne(timer):
    X = PCA(50).fit_transform(fashion_mnist.load_images()[:20_000])
    model = timer.measure_karhunen(lambda: TSNE().fit(X), rounds=1)
    score = compute_trustworthiness(X, model.embedding_)
    timer.add_note(f"trustworthiness {score:.4f}, KL {model.kl_divergence_:.3f}")
    peer, embeddings = sklearn.manifold.TSNE(n_jobs=-1, random_state=0), []
    ratio = timer.measure_peer("scikit-learn", lambda: peer.fit(X), 1)
    peer_score = compute_trustworthiness(X, peer.embedding_)
    timer.add_note(f"{peer_score:.4f}, KL {peer.kl_divergence_:.3f}")
    timer.measure_peer(
        "openTSNE", lambda: embeddings.append(openTSNE.TSNE(n_jobs=-1, random_state=0).fit(X)), 1
    )
    opentsne_score = compute_trustworthiness(X, np.asarray(embeddings[0]))
    timer.add_note(f"{opentsne_score:.4f}, KL {embeddings[0].kl_divergence:.3f}")
    assert score >= peer_score - 0.003
    assert ratio >= 1.5


@pytest.mark.parametrize("name", ["clustered", "fashion"])
def test_tsne_against_intelex(timer, name):
    sklearnex = pytest.importorskip("sklearnex.manifold", reason="It is built for x86-64 only.")
    if name == "clustered":
        X = data.clustered(20_000, 50)
    else:
        X = PCA(50).fit_transform(fashion_mnist.load_images()[:20_000])
    model = timer.measure_karhunen(lambda: TSNE().fit(X), rounds=3, warm_up=False)
    score = compute_trustworthiness(X, model.embedding_)
    timer.add_note(f"trustworthiness {score:.4f}, KL {model.kl_divergence_:.3f}")
    peer = sklearnex.TSNE(n_jobs=-1, random_state=0)
    ratio = timer.measure_peer("scikit-learn-intelex", lambda: peer.fit(X), 1)
    peer_score = compute_trustworthiness(X, peer.embedding_)
    timer.add_note(f"{peer_score:.4f}, KL {peer.kl_divergence_:.3f}")
    assert score >= peer_score
    assert ratio >= 1
